"""Exports a model as plain safetensors, with a model card, and pushes it to the Hub."""
