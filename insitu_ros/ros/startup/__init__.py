"""Process entry points and parameters."""
