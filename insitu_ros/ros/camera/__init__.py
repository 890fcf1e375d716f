"""Subscribes to a camera's image, depth and CameraInfo topics."""
