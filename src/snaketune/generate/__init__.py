"""Datasets that a model writes: a dataset's `generate:`."""
