"""Workers on a Ray cluster. This package needs Ray, so it is imported on use."""
