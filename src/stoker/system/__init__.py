"""The only package that makes system calls. Runs in any process.

`host` is the module for this platform, and every such module has the same functions. `files` is
likewise one of two modules, which work on POSIX descriptors or on Windows handles.
"""

import sys

if sys.platform == "win32":
    from stoker.system import handles as files
    from stoker.system import windows as host
else:
    from stoker.system import descriptors as files

    if sys.platform == "linux":
        from stoker.system import linux as host
    else:
        from stoker.system import macos as host

__all__ = ["files", "host"]
