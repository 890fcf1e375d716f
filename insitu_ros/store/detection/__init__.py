"""Matches one frame's features against the descriptors."""
