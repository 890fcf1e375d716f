"""Object descriptors, derived from keyframes, and their search index."""
