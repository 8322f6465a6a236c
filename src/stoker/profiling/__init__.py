"""`explain()`, and the profile of a few samples behind it. Runs in the trainer and a subprocess."""
