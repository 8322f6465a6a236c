"""The order of an epoch, and resuming it. Runs in the trainer."""
