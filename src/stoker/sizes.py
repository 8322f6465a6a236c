"""Parses and formats sizes, times, counts and arguments for people. Any process."""

import numbers
import re
from collections.abc import Mapping

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(value: object, name: str) -> int:
    """Return the bytes in a positive number or a text such as "8GB". Errors mention `name`."""
    size = 0.0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if binary else 1000) ** power
    if not 1 <= size < 2**62:
        raise ValueError(
            f'{name} must be a positive number of bytes or a size such as "512MB" or "8GiB", '
            f"not {value!r}."
        )
    return round(size)


def format_size(size: float) -> str:
    for unit, scale in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:,.1f} s"
    for unit, scale in ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return "0 ms"


def format_arguments(arguments: Mapping[str, object]) -> str:
    """Format keyword arguments as they would appear in a call."""
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in arguments.items())


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("tch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def printable(text: str) -> str:
    """Escape control characters, so that the user's text cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
