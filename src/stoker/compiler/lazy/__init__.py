"""Running a dataset's code once a sample, with its heavy steps deferred and fused. Any process.

A step is deferred only when it is proved unable to fail, so errors keep their place.
"""
