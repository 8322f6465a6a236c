"""Values that are not computed yet: their nodes, cache keys and rendering. Any process."""
