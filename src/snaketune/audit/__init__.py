"""Finds a dataset's suspect rows: likely wrong labels, one prompt with different replies, and the highest losses."""
