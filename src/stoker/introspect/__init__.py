"""Looking into a dataset without running its code: parts, changes and generators. Any process."""
