"""Exports a model as plain safetensors, with a card, and pushes it to the Hub."""
