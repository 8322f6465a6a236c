"""The rules, one module for each library. Each is imported once the user has imported that."""
