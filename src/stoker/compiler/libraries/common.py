"""What the entries of several libraries share. Any process."""

import functools
import importlib.metadata
import sys

SOUNDS = ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au .caf .sph .w64 .wv1"
"""The endings of the sound files that hold all their data."""
PICTURES = ".png .jpg .jpeg .bmp .gif .webp .pgm .ppm"
"""The same for image files. A TIFF file may name others, which tifffile then reads too."""


@functools.cache
def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "-"


def installed(packages: str) -> str:
    """Return the versions of those packages, without importing any."""
    return " ".join(map(_installed, packages.split()))


def libsndfile() -> str:
    """Return the version of the C library under soundfile, if that has been imported."""
    return str(getattr(sys.modules.get("soundfile"), "__libsndfile_version__", ""))
