"""`patch`, and the integrations with individual frameworks."""
