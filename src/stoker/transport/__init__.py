"""Shared buffers, the encoding of a batch, and channels between processes."""
