"""Scores replies with functions, judges and reward models."""
