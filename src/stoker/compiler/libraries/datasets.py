"""The way from Hugging Face's tables and streams to their decoders. Any process.

The library's own code is followed, so a name that another version lacks costs only speed.
"""

from stoker.compiler.lazy.scope import ROUTES

ROUTES["datasets.formatting.formatting"] = (
    "format_table",
    "Formatter.__call__",
    "PythonFormatter.format_",
    "CustomFormatter.format_",
    "PythonFeaturesDecoder.decode_",
)
ROUTES["datasets.features.features"] = "Features.decode_", "decode_nested_example"
ROUTES["datasets.features.audio"] = ("Audio.decode_example",)
ROUTES["datasets.iterable_dataset"] = (
    "FormattedExamplesIterable.__iter__",
    "MappedExamplesIterable.__iter__",
    "MappedExamplesIterable._iter",
    "FilteredExamplesIterable._iter",
    "BufferShuffledExamplesIterable.__iter__",
    "SelectColumnsIterable.__iter__",
    "SkipExamplesIterable.__iter__",
    "TakeExamplesIterable.__iter__",
    "RepeatExamplesIterable.__iter__",
    "StepExamplesIterable.__iter__",
    "_apply_feature_types_on_example",
)
