"""Images in a forward pass: their features, encoded once where the encoder is frozen, and their positions."""
