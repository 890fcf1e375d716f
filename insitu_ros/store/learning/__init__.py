"""Turns demonstrations and tracks into stored keyframes."""
