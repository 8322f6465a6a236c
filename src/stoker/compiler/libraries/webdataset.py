"""The way from a WebDataset pipeline to its decoders. Any process.

The library's own code is followed, so a name that another version lacks costs only speed. The
stages after a decoder need no mention, since they are given a proxy.
"""

from stoker.compiler.lazy.scope import ROUTES

ROUTES["webdataset.pipeline"] = ("DataPipeline.",)
ROUTES["webdataset.filters"] = "FilterFunction.__call__", "_map", "_decode", "_xdecode"
ROUTES["webdataset.autodecode"] = "Decoder.", "call_extension_handler"
ROUTES["webdataset.mix"] = "RoundRobin.", "RandomMix.", "round_robin_", "random_samples"
