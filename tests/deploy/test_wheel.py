import os
import shutil
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

from Cython.Utils import GENERATED_BY_MARKER

from tests.deploy.files import ROOT, assert_package_is_whole, copy_checkout, output_of


def test_the_wheel_holds_all_that_is_read_at_run_time(tmp_path):
    """Compiling takes minutes, so the editable install's modules are put where setuptools takes them for up to date."""
    source = copy_checkout(tmp_path)
    built = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}/draftmesh/cython_ext"
    package = source / "cython_ext"
    for pyx in [*package.rglob("*.pyx"), package / "_runtime.pyx"]:  # Cython writes the last one by itself.
        pyx.with_suffix(".c").write_text(GENERATED_BY_MARKER)
        module = pyx.relative_to(package).with_suffix(sysconfig.get_config_var("EXT_SUFFIX"))
        (built / module).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "cython_ext" / module, built / module)
    output_of(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source, env=os.environ | {"CC": "false"})
    [wheel] = (source / "dist").glob("*.whl")
    with ZipFile(wheel) as archive:
        assert_package_is_whole(set(map(Path, archive.namelist())))
