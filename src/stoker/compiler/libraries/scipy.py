"""The entries for SciPy, which imports each of its packages at first use. Any process."""

import sys
from typing import Any

from stoker.compiler.registry import Guard, Only, define_later, reads_file


class OwnFft(Guard):
    """Fails while `scipy.fft` has a backend of another package, or else a choice of backends."""

    def holds(self) -> bool:
        if (uarray := sys.modules.get("scipy._lib._uarray")) is None:
            return True
        try:
            chosen, local, _ = uarray.get_state()._pickle()
            (backend, *_), registered, _ = chosen["numpy.scipy.fft"]
            is_only = not registered and not any(local.get("numpy.scipy.fft", ()))
            return is_only and backend.__module__.startswith("scipy.")
        except (AttributeError, LookupError, TypeError, ValueError):
            return False


def _define(module: str, names: str, examples: str, *requires: Only, **details: Any) -> None:
    define_later(f"scipy.{module}", names, examples=examples, requires=requires, **details)


def _define_image(names: str, output: int, examples: str) -> None:
    """Add functions of `ndimage` that take an array to write to at that position."""
    _define("ndimage", names, examples, Only("output", output))


_define("io.wavfile", "read", "sound_file", Only("mmap", 1), effect=reads_file(0))
_define("io", "loadmat", "matlab_file", Only("mdict", 1), effect=reads_file(0))

_define_image("sobel prewitt", 2, "x")
_define_image("laplace", 1, "x")
_define_image("zoom shift uniform_filter gaussian_laplace gaussian_gradient_magnitude", 2, "x, i")
_define_image("convolve correlate", 2, "x, y")
_define_image("convolve1d correlate1d", 3, "x, y[0]")
_define_image("uniform_filter1d maximum_filter1d minimum_filter1d", 3, "x, i")
_define_image("percentile_filter", 4, "x, 50, i")
_define_image("map_coordinates", 2, "x, [[0.5], [1.5]]")
_define_image("label binary_fill_holes", 2, "grey")
_define_image("gaussian_filter median_filter maximum_filter minimum_filter", 3, "x, i")
_define_image("binary_opening binary_closing", 3, "grey")
_define_image("binary_dilation binary_erosion", 4, "grey")
_define_image(
    "gaussian_filter1d rotate affine_transform grey_dilation grey_erosion", 4, "x, [i, i]; x, i"
)
_DISTANCES = Only("distances", 4), Only("indices", 5)
_define("ndimage", "distance_transform_edt distance_transform_cdt", "grey", *_DISTANCES)
_define("ndimage", "center_of_mass find_objects", "grey")

_FFT: dict[str, Any] = {"guard": OwnFft([])}
_define("signal", "spectrogram stft welch periodogram hilbert", "wave", **_FFT)
_define("signal", "resample decimate", "wave, i", **_FFT)
_define("signal", "convolve correlate fftconvolve oaconvolve convolve2d", "x, y", **_FFT)
_define("signal", "resample_poly savgol_filter", "wave, 5, i")
_define("signal", "lfilter filtfilt", "[1, 1], [i, 1], wave")
_define("signal", "sosfilt sosfiltfilt", "[[1, 0, 0, 1, 0.5, 0]], wave")
_define("signal", "butter firwin iirnotch get_window", "3, 0.5; 0.5, 3; 'hann', 8", **_FFT)
_define("signal", "medfilt find_peaks", "wave")
_define("signal", "medfilt2d wiener", "x", **_FFT)
_define("signal", "detrend", "x", Only("overwrite_data", 4))
_TRANSFORMS = "fft ifft rfft irfft fft2 ifft2 rfft2 fftn ifftn"
_define("fft", _TRANSFORMS, "x", Only("overwrite_x", 4), **_FFT)
_define("fft", "dct idct", "x", Only("overwrite_x", 5), **_FFT)
_define("fftpack", "dct idct", "x", Only("overwrite_x", 5))
_define("fftpack", "fft rfft", "x", Only("overwrite_x", 3))

_define("spatial.distance", "cdist", "x, y")
_define("spatial.distance", "pdist", "x")
_define("interpolate", "griddata", "x[0], y[0], x[1]")
_define("stats", "zscore skew kurtosis rankdata", "x")
