"""Where work runs: workers, and the launcher that starts them."""
