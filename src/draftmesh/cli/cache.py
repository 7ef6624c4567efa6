"""`draftmesh cache`: the prompts that workers keep in --cache-dir."""

import time
from typing import Literal

import msgspec
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.runners.batch import PAGE_SIZE
from draftmesh.shared.prefix_folder import PrefixFolder


def cache(
    action: Literal["show", "clear"] = "show", name: str | None = None, /, *, cache_dir: str, json: bool = False
) -> None:
    """Show or erase the prefix cache on disk. Servers may be running; what they hold in memory needs /flush_cache.

    Parameters
    ----------
    action
        What to do.
    name
        Only the model that was served under this name.
    cache_dir
        The folder that the server was given.
    json
        Print the results as JSON.
    """
    folder = PrefixFolder(cache_dir)
    if not cache_dir or not folder.root.parent.is_dir():
        raise DraftmeshError(f"--cache-dir {cache_dir!r} is no folder.")
    stored = folder.usage()
    chosen = [usage for usage in stored if name in (None, usage.model_name)]
    if stored and not chosen:
        names = ", ".join(sorted({repr(usage.model_name) for usage in stored}))
        raise DraftmeshError(f"The cache has nothing of {name!r}, only of {names}.")
    rows = [
        {"model": each.model_name, "tokens": each.pages * PAGE_SIZE, "bytes": each.size_bytes, "used_at": each.used_s}
        for each in chosen
    ]
    if action == "clear":
        erased = folder.erase(name)
        print(msgspec.json.encode({"erased_bytes": erased}).decode() if json else f"Erased {decimal(erased)}.")
    elif json:
        print(msgspec.json.encode(rows).decode())
    elif not chosen:
        print(f"{folder.root.parent} holds no prompts.")
    else:
        figures = (Column(title, justify="right") for title in ("Tokens", "Size"))
        table = Table("Model", *figures, "Last used", box=None, pad_edge=False)
        for each in chosen:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.used_s))
            table.add_row(each.model_name, f"{each.pages * PAGE_SIZE:,}", decimal(each.size_bytes), used)
        Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
