"""Trains a model: the loop, checkpoints, several GPUs and the memory estimate. Each method is a file in `methods`."""
