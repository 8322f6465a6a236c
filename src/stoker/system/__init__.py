"""The only place for system calls. Any process.

`host` is the module for this platform, and each such module has the same functions. So have the
two that `files` may be, which work on descriptors or on Windows' handles.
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
