"""The steps that can be put off, with a module for each library. Any process."""
