"""Whether reading one sample can leave something behind for the next. Any process."""
