"""A simulated RGB-D camera for the demo and the tests, rendered without a GPU or a graphics library."""
