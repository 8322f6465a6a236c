"""Where and when the pipeline runs. Runs in the trainer."""
