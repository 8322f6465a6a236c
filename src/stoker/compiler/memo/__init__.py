"""Computing the pure steps of a dataset's code only once. Any process.

A call's key covers all that its result depends on, so a record cannot be stale. Timings and counts
decide only what is stored. docs/architecture.md has the design.
"""
