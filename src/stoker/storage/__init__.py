"""Samples kept in memory that processes share. Any process."""
