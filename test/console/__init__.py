"""A package, so that pytest stops the nodes and the browser as soon as these tests have run."""
