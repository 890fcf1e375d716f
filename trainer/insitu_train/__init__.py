"""Offline training for insitu_ros."""
