"""The vectorised mode, which runs a dataset's code once for a whole batch. Any process."""
