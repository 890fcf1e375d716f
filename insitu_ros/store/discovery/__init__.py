"""Clusters recurring unknown objects."""
