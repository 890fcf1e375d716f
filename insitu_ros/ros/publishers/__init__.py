"""Output topics, and the simulated camera."""
