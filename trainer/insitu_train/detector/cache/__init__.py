"""Cached backbone features of the training episodes."""
