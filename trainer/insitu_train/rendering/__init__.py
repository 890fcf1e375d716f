"""Renders training data from scans and photos."""
