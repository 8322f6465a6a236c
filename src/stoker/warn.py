"""Warnings to the user. Runs in the trainer."""

import inspect
import warnings

OWN_FAULT = (
    "The data is right. This is a fault in stoker: please report it. compile=False silences this."
)


class StokerWarning(UserWarning):
    """A warning about something that stoker did or noticed."""


def warn_user(text: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however deep in stoker or torch this is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("stoker", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, category, level)
