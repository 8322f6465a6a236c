"""The entries for imageio's readers. Any process."""

from stoker.compiler.lazy.readers import ending_in
from stoker.compiler.libraries.common import PICTURES, installed
from stoker.compiler.memo.settings import add_versions
from stoker.compiler.registry import Only, define_later, reads_file

add_versions("imageio", lambda: installed("pillow"))
for _module in "imageio.v2", "imageio.v3":
    define_later(
        _module,
        "imread",
        reads_file(0),
        lower=ending_in(PICTURES),
        requires=(Only("format", 1), Only("plugin", None), Only("extension", None)),
        examples="image_file",
    )
