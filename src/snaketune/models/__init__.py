"""Loads, probes, adapts, quantizes and saves models."""
