"""The result of `loader.stats()`: the figures, the verdict and the report."""
