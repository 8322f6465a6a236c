"""What a dataset's code may do, proved from its source without running it. Any process."""
