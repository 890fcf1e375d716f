"""The thesis's experiments: the comparison of methods in chapter 6, and of temporal filters in chapter 3."""
