"""The temporal filters of the thesis. Each runs over concatenated clips, without knowing the clip boundaries."""
