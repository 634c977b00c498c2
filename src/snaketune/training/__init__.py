"""Trains a model. `sft.py` is the method; the other files are what any method needs."""
