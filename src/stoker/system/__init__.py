"""The only place for system calls."""
