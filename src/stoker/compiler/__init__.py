"""Reading the dataset's code, to prove what it does and to run it faster. Any process."""
