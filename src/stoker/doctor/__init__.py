"""The `stoker` command: `run` and `doctor`, and their reports."""
