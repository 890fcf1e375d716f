"""Moves records and calls between nodes and threads."""
