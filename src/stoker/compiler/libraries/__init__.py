"""The registry entries, in a module for each library that is loaded once that library is."""
