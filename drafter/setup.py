"""Compiles the drafter. `draftmesh/` holds links to the parts of the full package that it needs."""

import os

from Cython.Build import cythonize
from setuptools import setup

setup(
    ext_modules=cythonize("draftmesh/cython_ext/draft/**/*.pyx", build_dir="build"),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
