"""Compiles every `.pyx`, and the C kernels into `cpu_kernels`."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCE = Path("src/draftmesh/cython_ext")

cpu_kernels = Extension(
    "draftmesh.cython_ext.cpu_kernels",
    sources=[str(path) for path in (SOURCE / "cpu_kernels.pyx", *sorted(SOURCE.glob("cpu/*.c")))],
    depends=[str(path) for path in SOURCE.glob("cpu/*.h")],
    # Equal bits need the compiler to fuse no multiplication of its own accord.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-g0"],
)

setup(
    ext_modules=cythonize([cpu_kernels, str(SOURCE / "*.pyx")], include_path=["src"]),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
