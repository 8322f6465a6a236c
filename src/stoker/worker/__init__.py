"""The worker's loop, and its messages."""
