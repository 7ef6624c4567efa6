"""Compiles every `.pyx`. A module's own flags are in the `# distutils:` lines at its top."""

import os

from Cython.Build import cythonize
from setuptools import setup

setup(
    ext_modules=cythonize("src/draftmesh/cython_ext/*.pyx", include_path=["src"]),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
