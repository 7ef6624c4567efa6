"""Telling one model's weights from another's, without reading them at every start."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import xxhash

from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.store.files import file_checksum, os_errors, replace_file

CHECKSUMS_FOLDER = "checksums"


def weights_id(files: ModelFiles, quantize: str | None, data_path: Path) -> str:
    """Returns an id that is equal for all copies of a model. File checksums are cached under `data_path`."""
    config = {key: value for key, value in files.config.items() if key[:1] != "_" and key != "transformers_version"}
    paths, checksums = files.weight_paths, []
    if files.task != "generate":  # Pooling and further layers change the results too, and config.json has neither.
        config["encoder"] = files.encoder.identity()
        paths = [*paths, *(layer.path for layer in files.encoder.dense)]
    for path in paths:
        with os_errors(f"read {path}"):
            checksums.append(_remembered_checksum(path, data_path / CHECKSUMS_FOLDER))
    return hashlib.sha256(json.dumps([config, quantize, checksums], sort_keys=True).encode()).hexdigest()[:16]


def _remembered_checksum(path: Path, folder: Path) -> str:
    stat = path.stat()  # Every write changes the ctime, so a stale checksum is never used.
    state = path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    note = folder / xxhash.xxh3_128_hexdigest(ascii(state).encode())
    with suppress(OSError, ValueError):
        if remembered := note.read_text(encoding="ascii"):
            return remembered
    checksum = file_checksum(path)
    with suppress(OSError):
        replace_file(note, checksum.encode(), durable=False)
    return checksum
