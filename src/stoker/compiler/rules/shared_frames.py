"""Applies the rules for pandas to the subclasses that `share` returns. Any process."""

import sys

from stoker.compiler.rules import frames

_shared = sys.modules["stoker.data.frames"]  # it lies above the compiler, and is loaded by now
frames.add_rules(_shared.DataFrame, _shared.Series)
