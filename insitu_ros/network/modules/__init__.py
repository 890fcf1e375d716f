"""The network's torch modules."""
