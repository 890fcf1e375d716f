"""The thesis's whole-frame training methods and evaluation protocol."""
