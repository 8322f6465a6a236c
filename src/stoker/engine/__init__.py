"""The trainer's side: the iterator, its executors and their supervision."""
