"""Exports a model as plain safetensors, with a card."""
