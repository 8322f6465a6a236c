"""The fast ways to make a batch. Any process."""
