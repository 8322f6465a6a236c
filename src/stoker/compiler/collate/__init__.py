"""Substitutes for the collate functions of libraries, and the parts that they share."""
