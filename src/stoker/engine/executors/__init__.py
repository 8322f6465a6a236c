"""Executors, which decide where and when the pipeline runs. Runs in the trainer."""
