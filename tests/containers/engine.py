"""The Docker engine, and stand-ins for the base images that need no registry.

`python -m tests.containers.engine` fills the builder's cache ahead of the tests, and needs only the standard library.
"""

import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

NAME, STAND_IN = "draftmesh-test", "draftmesh-stand-in"
BUILD_ARGUMENTS = {
    "PYTHON_IMAGE": f"{STAND_IN}:python",
    "TORCH_INDEX": os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple"),
}
_PIP_VARIABLES = ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT")


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, f"{command}\n{done.stdout[-5000:]}{done.stderr[-5000:]}"
    return done


def docker(*arguments, **options):
    return run("docker", *arguments, **options).stdout.strip()


def build(context, target, tag):
    """Returns the builder's log."""
    flags = [f"--build-arg={name}={value}" for name, value in BUILD_ARGUMENTS.items()]
    return run("docker", "build", "--progress=plain", "--target", target, "--tag", tag, *flags, context).stderr


def size_mb(image):
    return int(docker("image", "inspect", "--format={{.Size}}", image)) / 1e6


def build_stand_ins():
    """The engine keeps them, so only the first call takes long. debootstrap needs root."""
    with tempfile.TemporaryDirectory() as temporary:
        if not docker("images", "--quiet", f"{STAND_IN}:debian"):
            _import_debian(Path(temporary))
        context = shutil.copytree(Path(__file__).with_name("stand_ins"), Path(temporary, "context"))
        trusted = ssl.create_default_context().get_ca_certs(binary_form=True)
        (context / "trusted.pem").write_text("".join(sorted(map(ssl.DER_cert_to_PEM_cert, trusted))))
        for name in "python", "redis", "prometheus", "grafana":
            build(context, name, f"{STAND_IN}:{name}")


def _import_debian(folder):
    root, archive = folder / "root", folder / "root.tar"
    run("debootstrap", "--variant=minbase", "bookworm", root)
    # As in Debian's own image, apt starts no service and keeps no archive or cache.
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)
    cleaning = 'DPkg::Post-Invoke {"rm -f /var/cache/apt/archives/*.deb";};'
    (root / "etc/apt/apt.conf.d/clean").write_text(f'{cleaning} Dir::Cache {{pkgcache ""; srcpkgcache "";}};\n')
    (root / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\npath-exclude /usr/share/doc/*\n")
    left_out = ["./var/cache/apt/*.bin", "*.deb", "./var/lib/apt/lists/*", "./usr/share/doc/*", "./usr/share/locale/*"]
    run("tar", "--create", "--file", archive, "--directory", root, *(f"--exclude={each}" for each in left_out), ".")
    settings = [f"--change=ENV {name}={os.environ[name]}" for name in _PIP_VARIABLES if name in os.environ]
    docker("import", *settings, archive, f"{STAND_IN}:debian")


if __name__ == "__main__":
    build_stand_ins()
    build(Path(__file__).parents[2], "service", f"{NAME}:service")
