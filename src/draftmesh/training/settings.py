"""The flags of `draftmesh train`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cyclopts import Parameter

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import InputSettings
from draftmesh.services.worker.settings import ExamplesGb
from draftmesh.shared.settings import Positive, StoreSettings
from draftmesh.shared.store.base import OPERATOR


@dataclass(frozen=True, kw_only=True)
class TrainSettings(InputSettings, StoreSettings):
    minutes: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 15.0
    """How long the command may take in all, for collecting examples and for training."""
    tokens: Positive | None = None
    """Collect this many tokens to train on, and not as many as suit --minutes."""
    prompts: bool = False
    """Have the model answer everything: each line of a text file, each record's text, and a log's prompts anew."""
    field: str | None = None
    """The key, column or dotted path that holds a record's text, or its prompt with --prompts."""
    encoding: str | None = None
    """The encoding of the files, such as cp1252 or utf-16. By default UTF-8, or what an HTML page declares."""
    tenant: str = OPERATOR
    """Whose rows to take from a log, and whose head this is unless a key says that; the operator's by default."""
    assume_unsalted: bool = False
    """Take the rows of an older request log too, which does not say which requests had a cache_salt."""
    served_model_name: str | None = None
    """The model's name in the store, if the mesh serves it under another."""
    chat_template: str | None = None
    """The Jinja file that the mesh renders chats with, if it has a --chat-template."""
    shared: bool = False
    """Let every tenant without a head draft from this one, and so probe the text that it was trained on."""
    url: str | None = None
    """Publish to this gateway or ingest service, instead of the store."""
    api_key: str | None = None
    """The key for --url. It decides whose head this is."""
    output: Annotated[Path | None, Parameter(alias="-o")] = None
    """Write the head to this file, and publish nothing."""
    examples_gb: ExamplesGb = 8.0
    """The most disk space for the examples of this command's runs."""
    device: str = "cpu"
    """Where the model collects examples; cuda takes the experimental GPU kernels. The head is trained on the CPU."""
    quantize: Literal["q8_0", "q4_0"] | None = None
    """Round safetensors weights to this type, which collects faster."""
    threads: Positive | None = None
    """Threads for the model and for training; by default one for each physical performance core."""

    def check(self) -> None:
        if self.output and (self.url or self.shared):
            raise DraftmeshError("--output writes a file, so --url and --shared do not apply.")
        if self.output and (not self.output.parent.is_dir() or self.output.is_dir()):
            raise DraftmeshError(f"--output must name a file in a folder that exists, not {self.output}.")
        if self.shared and self.tenant != OPERATOR:
            raise DraftmeshError("Only the operator's head can be --shared; leave --tenant out.")
