"""A file for each training method. Its `METHOD`, a subclass of `Method`, is found by the file's name.

These modules are imported when a config is checked, so they import torch and numpy only inside functions.
"""
