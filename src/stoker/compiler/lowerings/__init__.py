"""The proxies for images and tensors, and what a lazy run does in place of library functions."""
