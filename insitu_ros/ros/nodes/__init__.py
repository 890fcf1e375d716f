"""The three lifecycle nodes."""
