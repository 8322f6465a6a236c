"""Finding the user's source, and resolving its attributes and calls. Any process."""
