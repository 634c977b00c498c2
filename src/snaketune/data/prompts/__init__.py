"""Reads a file's rows as prompts for `predict`, the way that the model's datasets were read."""
