"""Inspects a dataset's parts, changes and generators without running its code. Any process."""
