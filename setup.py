"""Compiles every `.pyx`, and the C kernels into `cpu.program`."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("src/draftmesh/cython_ext")
# musl gives a thread 128 KB of stack, and the kernels' deepest calls pass through two large frames.
FRAME_LIMIT = "-Werror=frame-larger-than=32768"

cpu_kernels = Extension(
    "draftmesh.cython_ext.cpu.program",
    sources=[str(path) for path in (SOURCE / "cpu/program.pyx", *sorted(SOURCE.glob("cpu/kernels/*.c")))],
    depends=[str(path) for path in SOURCE.glob("cpu/kernels/*.h")],
    # Results must be the same bit for bit on every path, so the compiler may not fuse multiplies and adds by itself.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"],
)


class ParallelBuild(build_ext):
    """Also compiles one extension's sources side by side: each instruction set's kernels take up to half a minute."""

    def build_extensions(self):
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources, **options):
            # Debug information is slow to write.
            options["extra_postargs"] = [*options["extra_postargs"], "-g0", FRAME_LIMIT]
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                return list(threads.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


setup(
    cmdclass={"build_ext": ParallelBuild},
    ext_modules=cythonize([cpu_kernels, str(SOURCE / "**/*.pyx")], include_path=["src"]),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
