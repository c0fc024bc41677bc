"""Compiles every .pyx in the package. The metadata is in pyproject.toml."""

import os
import platform
import sys
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64") or sys.maxsize < 2**32:
    sys.exit(
        f"asyncrl needs a 64-bit Python on Linux, x86-64 or aarch64, for fork and futexes; this is {sys.platform} on "
        f"{platform.machine()}. On Windows use WSL 2, and on macOS a Linux container."
    )

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), "."],
        depends=[str(header) for header in Path("asyncrl").rglob("*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        # Never -march=native: kernels marked VECTORISED choose their instructions when they load.
        extra_compile_args=["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math"],
    )
    for source in sorted(Path("asyncrl").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "cdivision": True, "annotation_typing": False},
    ),
    options={"build_ext": {"parallel": len(os.sched_getaffinity(0))}},
)
