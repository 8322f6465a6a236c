"""Extends the support for pandas to the subclasses that `share` returns. Any process."""

import sys

from stoker.compiler.libraries import pandas

_shared = sys.modules["stoker.data.frames"]  # it lies above the compiler, and is loaded by now
pandas.add_rules(_shared.DataFrame, _shared.Series)
