"""Rows as tokens: one layer for training, evaluation and chat. Nothing here loads a model."""
