"""Loading, adapters, precision, the forward pass and generation."""
