"""Service and action servers."""
