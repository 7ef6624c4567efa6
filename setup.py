"""Compiles every `.pyx`, and the C kernels into `cpu.program`.

The kernels are compiled for every instruction set of the architecture, so that the result runs on any processor. With
ONLY_BEST_INSTRUCTION_SET=1, which `make run` sets, they are compiled only for the best one of this machine.
"""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE = Path("src/draftmesh/cython_ext")
KERNELS = SOURCE / "cpu/kernels"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# musl gives a thread 128 KB of stack, and the kernels' deepest calls pass through two large frames.
FRAME_LIMIT = "-Werror=frame-larger-than=32768"
# An older compiler lacks these instruction sets. Each maps to the one that takes its place then.
RECENT_SETS = {"avx-vnni": "avx2", "neon-i8mm": "neon-dotprod"}

cpu_kernels = Extension(
    "draftmesh.cython_ext.cpu.program",
    sources=[str(path) for path in (SOURCE / "cpu/program.pyx", *sorted(KERNELS.glob("*.c")))],
    depends=[str(path) for path in KERNELS.glob("*.h")],
    # Results must be the same bit for bit on every path, so the compiler may not fuse multiplies and adds by itself.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"],
)
# Cython's code for memoryviews would otherwise be most of every module, and take most of the build.
cython_runtime = Extension("draftmesh.cython_ext._runtime", sources=[str(SOURCE / "_runtime.c")])


class ParallelBuild(build_ext):
    """Also compiles one extension's sources side by side: each instruction set's kernels take up to half a minute."""

    def build_extensions(self):
        if os.environ.get("ONLY_BEST_INSTRUCTION_SET") == "1":
            self.omit_instruction_sets(next(each for each in self.extensions if each.name == cpu_kernels.name))
        compile_serially = self.compiler.compile

        def compile_one(source, options):
            try:
                return compile_serially([source], **options)[0]
            except CompileError:
                if (name := set_name(Path(source))) not in RECENT_SETS:
                    raise
                self.warn(f"This compiler lacks {name}, so the kernels are built without it.")
                return compile_serially([self.write_stubs(f"no-{name}.c", [name])], **options)[0]

        def compile_in_parallel(sources, **options):
            # Debug information is slow to write.
            options["extra_postargs"] = [*options["extra_postargs"], "-g0", FRAME_LIMIT]
            with ThreadPoolExecutor(CORES) as threads:
                return list(threads.map(lambda source: compile_one(source, options), sources))

        self.compiler.compile = compile_in_parallel
        self.parallel = CORES  # An editable install would forget this if it were an option of `setup`.
        super().build_extensions()

    def omit_instruction_sets(self, extension):
        """Asks dispatch.c for the best instruction set, and replaces the others by stubs."""
        files, folder = {set_name(path): str(path) for path in KERNELS.glob("isa_*.c")}, Path(self.build_temp)
        main = "#include <stdio.h>\nint main(void) { return puts(dm_supported_isa(0)->name) < 0; }\n"
        sources = [self.write_stubs("best.c", files, main), str(KERNELS / "dispatch.c")]
        self.compiler.link_executable(self.compiler.compile(sources, str(folder)), "best", str(folder))
        best = subprocess.check_output([folder / "best"], text=True).strip()
        for name in best, RECENT_SETS.get(best):
            files.pop(name, None)
        extension.sources = [source for source in extension.sources if source not in files.values()]
        extension.sources.append(self.write_stubs("omitted.c", files))

    def write_stubs(self, file_name, names, more=""):
        """Writes a C file with instruction sets that have only a name, and returns its path."""
        path = Path(self.build_temp, file_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        stubs = "".join(f'const dm_isa dm_{name.replace("-", "_")} = {{"{name}"}};\n' for name in names)
        path.write_text(f'#include "{KERNELS.resolve()}/program.h"\n{stubs}{more}')
        return str(path)


def set_name(path):
    return path.stem.removeprefix("isa_").replace("_", "-")


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        cmdclass={"build_ext": ParallelBuild},
        ext_modules=cythonize(
            [cpu_kernels, cython_runtime, str(SOURCE / "**/*.pyx")],
            include_path=["src"],
            shared_utility_qualified_name=cython_runtime.name,
            nthreads=CORES,
        ),
    )
