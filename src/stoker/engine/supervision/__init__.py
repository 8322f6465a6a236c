"""Dead workers, hangs, low memory and bad samples. Runs in the trainer."""
