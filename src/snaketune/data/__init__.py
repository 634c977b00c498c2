"""From the files that users bring to train and test rows in one shape."""
