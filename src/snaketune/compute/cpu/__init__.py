"""Tuning that applies only on a CPU."""
