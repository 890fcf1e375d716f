"""Training of each head."""
