"""Turns indices into a batch. The same code runs in the trainer and in every worker."""
