"""The entries for librosa, which imports each of its modules at first use. Any process."""

import sys
from typing import Any

from stoker.compiler.lazy.readers import ending_in
from stoker.compiler.libraries.common import SOUNDS, installed, libsndfile
from stoker.compiler.libraries.scipy import OwnFft
from stoker.compiler.memo.settings import add_versions
from stoker.compiler.registry import define_later, reads_file

_VERSION = sys.modules["librosa"].__version__
_USUAL_FFT = "numpy.fft" if _VERSION.startswith(("0.8", "0.9", "0.10")) else "scipy.fft"


class _UsualFft(OwnFft):
    """Also fails after `librosa.set_fftlib`."""

    def holds(self) -> bool:
        chosen = getattr(sys.modules.get("librosa.core.fft"), "get_fftlib", None)
        return (chosen is None or chosen() is sys.modules.get(_USUAL_FFT)) and super().holds()


def _define(module: str, names: str, examples: str = "", **details: Any) -> None:
    define_later(f"librosa.{module}", names, guard=_UsualFft([]), examples=examples, **details)


_COMPANIONS = "scipy numba soundfile soxr resampy samplerate"
add_versions("librosa", lambda: f"{installed(_COMPANIONS)} {libsndfile()}")

_define("core.audio", "load", "sound_file", effect=reads_file(0), lower=ending_in(SOUNDS))
_define("core.audio", "resample", "wave, orig_sr=8000, target_sr=4000")
_define("core.audio", "to_mono autocorrelate mu_compress", "wave")
_define("core.spectrum", "stft", "wave")
_define("core.spectrum", "power_to_db amplitude_to_db db_to_power db_to_amplitude magphase", "x")
_define("filters", "mel", "sr=8000, n_fft=64, n_mels=4")
_define("util.utils", "normalize", "x")
_define("util.utils", "fix_length pad_center", "x, size=8")
_define("feature.spectral", "melspectrogram mfcc rms", "y=wave")
_define("feature.utils", "delta", "wave")
_define("effects", "preemphasis trim split", "wave")

# An example of these would have Numba compile for seconds. Their first real calls are checked.
_define("core.audio", "lpc zero_crossings")
_define("core.spectrum", "istft pcen")
_define("core.constantq", "cqt vqt hybrid_cqt pseudo_cqt")
_define("core.pitch", "yin pyin piptrack")
_define("feature.spectral", "chroma_stft chroma_cqt chroma_cens tonnetz zero_crossing_rate")
_define("feature.spectral", "spectral_centroid spectral_bandwidth spectral_contrast")
_define("feature.spectral", "spectral_flatness spectral_rolloff")
_define("effects", "hpss harmonic percussive pitch_shift time_stretch")
_define("feature.utils", "stack_memory")
_define("onset", "onset_strength")
