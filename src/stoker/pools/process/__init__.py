"""Workers on this machine, and the processes that start them."""
