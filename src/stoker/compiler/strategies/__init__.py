"""The strategies that load a batch faster than the eager loop. Any process."""
