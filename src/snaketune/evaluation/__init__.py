"""Scores saved models on test rows, with intervals."""
