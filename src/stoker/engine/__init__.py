"""The trainer's side: the iterator and the one wait loop."""
