"""The only place for system calls. Any process.

`host` is the module for this platform, and each such module has the same functions.
"""

import sys

if sys.platform == "linux":
    from stoker.system import linux as host
else:
    from stoker.system import macos as host

__all__ = ["host"]
