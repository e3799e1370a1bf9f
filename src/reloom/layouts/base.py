"""What a layout is: how to recognise it, read it and write it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from reloom.containers.text import read_json
from reloom.families.request import Request
from reloom.layouts.options import Option
from reloom.layouts.options import Options as Options
from reloom.layouts.saves import Save
from reloom.model.ledger import Ledger
from reloom.model.lora import Lora
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.storage.location import Location
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile

Unmerged = Literal["alone", "with its base"]


@dataclass(frozen=True)
class Written:
    """The files of a checkpoint, described and not yet written."""

    model: Model  # as reading the files gives it back: after any drop or change that the layout forced
    files: Sequence[OutputFile]
    roles: Mapping[str, Sequence[str]]  # native name to the roles in it
    load_flags: Sequence[str] = ()  # for the framework's own command line


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """What a layout reads where the tensors are an update to another model."""

    on: Callable[[Model | None], Lora]  # It names the factors for a base.
    needs_base: bool = False  # Even unmerged, they cannot be named without one.
    recorded_base: object = None
    revision: object = None
    saved_base: Callable[[Request], Model] | None = None  # The save holds the frozen weights too.
    # These are the save's frozen weights, if they are not read.
    left_out: Mapping[str, Tensor] = field(default_factory=dict)
    own_keys: Sequence[str] = ()  # These keys of `--set` are the adapter's, and the rest its base's.
    resumed: Callable[[Model], Model] | None = None  # It gives the unmerged adapter the run's training state.


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    summary: str
    families: Sequence[str]  # model types; "*" for any that keeps Hugging Face's names
    # Given any folder, file or prefix that a user might point at: the checkpoint's top folder, or None.
    recognise: Callable[[Location], Location | None]
    read: Callable[[Location, Request, Ledger], Model | Adapter]
    write: Callable[[Model, Options, Remarks], Written] | None = None
    read_config: Callable[[Location], Mapping[str, Any]] = read_json  # --config, in Hugging Face's keys
    options: Sequence[Option] = ()
    # What `write` makes of a model's training state. With "masters" it wants float32, and keeps a working copy too.
    resumes_from: Literal["weights", "masters"] | None = None
    lacks_rates: bool = False  # Its saves record no rate, betas, eps or decay, which `--set` then gives.
    resumes_adapters: bool = False  # With that state, it takes the unmerged adapter of a LoRA run too.
    # Set if `write` takes an unmerged adapter, and says whether it needs `Model.base`.
    adapter: Unmerged | None = None
    # The next three decide what `--overwrite` may delete, so they name nothing that is not surely the layout's.
    marks: Sequence[str] = ()  # its config or tracker: without one of these, a top folder is no checkpoint
    files: Sequence[str] = ()  # globs of its files in the top folder, the marks among them
    saves: Callable[[Location], Sequence[Save]] = lambda run: ()  # given any folder
    companion_folders: Callable[[Location], Sequence[Location]] = lambda path: ()  # beside the top folder
    # Given a save with no config: the folder or Hub id that its run records, which then stands for `--config`.
    started_from: Callable[[Location], str | None] = lambda path: None
    # The norms that `write` is to be given zero-centred.
    centred: Callable[[Model, Options], frozenset[str]] = lambda model, options: frozenset()
    fit: Callable[[Model, Remarks], Model] = lambda model, remarks: model  # It drops what has no place.
    dtype: DType | None = None  # Its framework restores no other, so this stands for `--dtype` by default.
    quantises: bool = False  # Its `write` obeys `--quantize` itself, with types of its own.
    # It gives what names the output to its framework, from the output's place and the report's details.
    load_argument: Callable[[str, Mapping[str, Any]], str] = lambda place, details: f"--load {place}"
    borrows_tower: bool = False  # A run may lack its vision tower, which `--base` then gives.
