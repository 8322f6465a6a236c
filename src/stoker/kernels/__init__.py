"""Loops over pixels, in an optional C extension. Only this folder imports it. Any process."""
