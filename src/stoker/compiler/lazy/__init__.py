"""Running a dataset's code once a sample, with its image steps put off and fused. Any process.

A step is put off only when it is proved unable to fail, so errors keep their place.
"""
