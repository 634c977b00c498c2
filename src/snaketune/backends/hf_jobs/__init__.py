"""Runs a workspace on Hugging Face Jobs. A private dataset repo holds what must outlive the rented machine."""
