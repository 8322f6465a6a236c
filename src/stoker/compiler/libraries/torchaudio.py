"""The entries for torchaudio's functions. Its transforms are followed to these. Any process."""

import sys
from typing import Any

import torchaudio
from torchaudio.compliance import kaldi
from torchaudio.functional import filtering, functional

from stoker.compiler.lazy.readers import ending_in
from stoker.compiler.libraries.common import installed, libsndfile
from stoker.compiler.memo.settings import add_versions
from stoker.compiler.registry import UNLOOPED, Only, define, reads_file

_LOSSLESS = ".wav .flac .aif .aiff .sph"
"""The samples of other formats depend on the system's FFmpeg, whose version is not in a key."""


def _decoders() -> str:
    dispatcher = sys.modules.get("torchaudio._backend.utils")  # until version 2.8
    backends = [*getattr(dispatcher, "get_available_backends", dict)()]
    return f"{backends} {installed('soundfile torchcodec')} {libsndfile()}"


def _define(module: Any, names: str, examples: str = "", *requires: Only) -> None:
    define(module, names, UNLOOPED, examples=examples, requires=requires)


add_versions("torchaudio", _decoders)
define(torchaudio, "load", reads_file(0), lower=ending_in(_LOSSLESS), examples="sound_file")

for _name, _dither in ("spectrogram", 3), ("fbank", 3), ("mfcc", 4):
    _define(kaldi, _name, "wave[None]", Only("dither", _dither, (0,)))

_define(functional, "resample", "wave, 2, 1")
_define(functional, "spectrogram", "wave, 0, wave[:64], 64, 32, 64, 2.0, False")
_define(functional, "amplitude_to_DB", "x, 10.0, 1e-9, 0.0")
_define(functional, "DB_to_amplitude", "x, 1.0, 1.0")
_define(functional, "compute_deltas sliding_window_cmn preemphasis deemphasis", "x")
_define(functional, "mu_law_encoding mu_law_decoding", "x / 9, 256")
_define(functional, "fftconvolve convolve", "x, y")
_define(functional, "melscale_fbanks", "65, 0.0, 4000.0, 4, 8000")
_define(functional, "create_dct", "i, 4, None")
_define(functional, "detect_pitch_frequency loudness pitch_shift speed spectral_centroid")
_define(functional, "_apply_sinc_resample_kernel")
_define(filtering, "lowpass_biquad highpass_biquad bandpass_biquad", "x, 8000, 1000.0")
_define(filtering, "gain", "x")
_define(filtering, "lfilter filtfilt vad")
