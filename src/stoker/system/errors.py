"""Error messages, with remedies, for when the system refuses memory or a file. Any process."""

import contextlib
import errno
import os
from collections.abc import Iterator

_DISK = "Free some space in the temporary folder, or set TMPDIR to a folder that has room."
_REMEDIES: dict[int | None, str] = {
    errno.EFBIG: "Raise `ulimit -f`, which caps shared memory as it does files.",
    errno.ENOMEM: "Free some memory, or let the paging file grow."
    if os.name == "nt"
    else "Raise `ulimit -v` if it is set, or free some memory.",
    errno.EMFILE: "Raise `ulimit -n`, or close files that this process no longer needs.",
    errno.ENOSPC: _DISK,
    errno.EDQUOT: _DISK,
}


@contextlib.contextmanager
def explained(doing: str, otherwise: str = "") -> Iterator[None]:
    """Add a remedy to an `OSError` about a lack of resources.

    If calls are nested, the outermost message wins, since that caller knows what the space was for.
    """
    try:
        yield
    except OSError as error:
        # `tempfile` reports a folder that is too full to write to as missing.
        code = errno.ENOSPC if "No usable temporary directory" in str(error) else error.errno
        if code is None or code not in _REMEDIES:
            raise
        text = f"Could not {doing}: {os.strerror(code)}. {_REMEDIES[code]} {otherwise}"
        raise OSError(code, text.strip()) from None
