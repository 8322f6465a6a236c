"""The C extension. Without a compiler, the install goes on without it."""

import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/stoker/kernels/c")
# Buffers are in the stable ABI from 3.11 on. Free-threaded builds have no stable ABI.
IS_STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

# A fused multiply-add rounds otherwise than Pillow does. The rest lets the loops be vectorised.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type != "msvc":
            extension.extra_compile_args, extension.libraries = FLAGS, ["m"]
        super().build_extension(extension)


native = Extension(
    "stoker.kernels._native",
    sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] * IS_STABLE,
    py_limited_api=IS_STABLE,
    optional=True,
)
setup(
    ext_modules=[native],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_STABLE else {},
)
