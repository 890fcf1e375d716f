"""Stage three: associates matches over time, and gives detections with stable names, ids and positions."""
