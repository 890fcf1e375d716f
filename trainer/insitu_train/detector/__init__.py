"""The recipe for the shipped heads: render, cache features, train, calibrate."""
