"""`patch`, and what single frameworks need."""
