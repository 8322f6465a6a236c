"""Describes a loader's file cache, and what a larger one would gain. Runs in the trainer."""

from stoker.metrics import CacheUse
from stoker.sizes import format_size
from stoker.stats.wording import how_to_apply

_NEARLY_FULL = 0.9


def describe_use(use: CacheUse | None) -> str:
    if use is None:
        return ""
    places = (use.memory, use.max_memory, "memory"), (use.folder, use.max_folder, "cache_dir")
    held = [f"{format_size(a)} of {format_size(b)} in {where}" for a, b, where in places if b]
    return f"{use.hits:,} hits and {use.misses:,} misses; {', '.join(held)}."


def gain_from_more(use: CacheUse | None, epochs: int, builder: str = "stoker") -> str:
    if use is None:
        how = how_to_apply({"cache_bytes": "auto"}, builder)
        return f"The cache is off. To keep whatever is quicker to fetch than to compute, {how}."
    if not use.hits and not use.misses:
        return "No step has proved worth keeping."
    if use.is_paused:
        return "The cache is not growing now, since the loop did not wait for its latest batches."
    places = {"cache_bytes": (use.memory, use.max_memory)}
    places["cache_dir_bytes"] = use.folder, use.max_folder
    option, (held, most) = max(places.items(), key=lambda pair: pair[1][1])
    if held < _NEARLY_FULL * most:
        return "" if use.max_folder else "With cache_dir=, the next run would start with hits."
    # Only the epochs after the first could hit.
    share = use.hits / max(1, use.hits + use.misses) * epochs / (epochs - 1) if epochs > 1 else 0
    if share > 0.98:
        return ""
    enough = f'{option}="{format_size(1.05 * held / share)}"' if share else f"A larger {option}"
    other = "" if use.max_folder else ", or cache_dir=,"
    rest = f"the other {1 - share:.0%}" if share else "more"
    return f"The cache is full. {enough}{other} would hold {rest} of the samples."
