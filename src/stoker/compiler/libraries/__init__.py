"""One module of registry entries for each library. It is loaded once that library is."""
