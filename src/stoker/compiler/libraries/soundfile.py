"""The entries for soundfile. Any process."""

from typing import Any

import soundfile
from soundfile import SoundFile

from stoker.compiler.lazy.readers import ending_in
from stoker.compiler.libraries.common import SOUNDS, libsndfile
from stoker.compiler.memo.settings import add_versions
from stoker.compiler.registry import ADVANCES, UNLOOPED, Only, Returns, define, reads_file

add_versions("soundfile", libsndfile)
_READER: dict[str, Any] = {"lower": ending_in(SOUNDS), "examples": "sound_file"}
define(soundfile, "read", reads_file(0), max_arguments=7, **_READER)
define(soundfile, "SoundFile", reads_file(0), requires=(Only("mode", 1, ("r", "rb")),), **_READER)
define(SoundFile, "samplerate frames channels subtype __enter__", UNLOOPED)
define(SoundFile, "read", ADVANCES, returns=Returns.NEW, max_arguments=5)
define(SoundFile, "seek tell close __exit__", ADVANCES, returns=Returns.NEW)
