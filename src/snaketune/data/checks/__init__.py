"""Finds what is wrong with a dataset's rows, and words it for the user."""
