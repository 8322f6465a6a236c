"""What `loader.stats()` returns: the figures, the verdict and the report."""
