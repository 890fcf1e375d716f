"""Evaluation of a memory on annotated images: dataset readers, and detection and discovery metrics."""
