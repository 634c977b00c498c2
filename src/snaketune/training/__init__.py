"""Trains a model. Each method is a file with a `Trainer`; the other files are what any method needs."""
