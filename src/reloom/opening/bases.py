"""Reads a checkpoint whose layout is known, with the base that an adapter or a run without its tower needs."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from reloom.conversion.report import saved_config
from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.request import Settings
from reloom.layouts.base import Layout, Unmerged
from reloom.layouts.dcp.reading import config_near
from reloom.layouts.hf import HF
from reloom.layouts.hf.reading import read_weights_file
from reloom.layouts.megatron import MEGATRON, MEGATRON_LEGACY
from reloom.layouts.megatron.lora import MEGATRON_LORA
from reloom.layouts.megatron.lora.reading import read_lora
from reloom.layouts.megatron.lora.runs import RUN_KEYS
from reloom.layouts.peft import PEFT
from reloom.layouts.peft.in_saves import ADAPTER_KEYS, Frozen, adapter_in_save, leave_base
from reloom.layouts.peft.merging import merge
from reloom.layouts.peft.reading import Adapter, adapter_file, read_adapter
from reloom.layouts.peft.writing import unmerged
from reloom.layouts.registry import LAYOUTS
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.tokens import highest_token_id
from reloom.opening.companions import companions_in
from reloom.opening.hub import locate
from reloom.opening.lookalikes import blaming_lfs_pointers
from reloom.steps.merge import recorded_base, recording_base, with_own_files
from reloom.storage.local import keeping_files_open
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

if TYPE_CHECKING:
    from reloom.opening.checkpoints import Source

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass
class Opening:
    layout: Layout
    path: Location
    root: Location
    ledger: Ledger
    config: PathLike | None
    overrides: Mapping[str, Any]
    base: PathLike | None
    download: bool
    unmerged: Unmerged | None
    reopen: Callable[..., "Source"]  # opens a base
    under: "Source | None" = None
    is_adapter: bool = False
    folders: list[Location] = field(default_factory=list)

    def model(self) -> Model:
        if self.layout.adapter:  # which refuses to be read alone
            return self.layout.read(self.path, Settings(), self.ledger)
        takes_tower = self.base is not None and self.layout in (MEGATRON, MEGATRON_LEGACY)
        lender = self._open_lender() if takes_tower else None
        settings, companions = self._surroundings(lender)
        with keeping_files_open(), blaming_lfs_pointers(self.path):
            model = self.layout.read(self.path, settings, self.ledger)
        for folder in model.companion_folders:
            companions = companions_in(folder) | companions
        if self.base is None:
            return replace(model, companions=companions)
        lent = [role for role, t in model.weights.items() if lender and t is lender.weights.get(role)]
        if not (lender and self.under and lent):
            raise self._needs_no_base()
        self.ledger.warnings.append(f"The run has no vision tower, so that of {self.under.name} is taken.")
        self.ledger.thorough_checks += self.under.ledger.thorough_checks
        self.ledger.changes += self.under.ledger.changes
        return with_own_files(model, lender, companions)

    def _needs_no_base(self) -> ReloomError:
        return ReloomError(
            f"--base is for an adapter, or a Megatron run that lacks its vision tower. {self.path} is a whole model.",
            code="usage",
        )

    def _open_lender(self) -> Model:
        assert self.base is not None
        self.under = self.reopen(self.base, download=self.download, is_base=True)
        if not (self.under.model.family and self.under.model.family.text):
            raise self._needs_no_base()
        return self.under.model

    def _surroundings(self, base: Model | None = None) -> tuple[Settings, dict[str, Tensor]]:
        given: Mapping[str, Any] = base.hf_config() if base else {}
        self.folders = []
        if self.config is not None:
            self.folders.append(named := locate(self.config, weights=False))
            given = self.layout.read_config(named / "config.json" if named.is_dir() else named)
        companions = self._companions(*self.folders)
        highest = partial(highest_token_id, {**(base.companions if base else {}), **companions})
        return Settings(self.overrides, given, saved_config(self.root), highest, base), companions

    def _companions(self, *others: Location) -> dict[str, Tensor]:
        folders = (*self.layout.companion_folders(self.path), *others, self.root)  # the last wins
        return {name: data for folder in folders for name, data in companions_in(folder).items()}

    def adapter(self) -> Model:
        """Merged into its base, or else as `unmerged` gives it."""
        if self.ledger.optimizer:
            raise ReloomError("reloom reads no optimizer state from the save of an adapter.")
        self.is_adapter, was_given = True, self.base is not None
        keys = ("lora_alpha", *RUN_KEYS) if self.layout is MEGATRON_LORA else ADAPTER_KEYS
        own = {key: value for key, value in self.overrides.items() if key in keys}
        self.overrides = {key: value for key, value in self.overrides.items() if key not in own}
        with keeping_files_open(), blaming_lfs_pointers(self.path):
            adapter, base = self._adapter_and_base(own)
        self.ledger.require_empty()
        if not self.unmerged:
            assert base
            into = self.under.name if self.under else "the base that is saved with them"
            self.ledger.changes.append(
                f"{len(adapter.updates):,} {adapter.config.method} updates merged into {into}"
            )
            return with_own_files(merge(adapter, base, self.ledger), base, self._companions())
        if base:
            merge(adapter, base, Ledger())  # which refuses an adapter that does not fit
        # peft loads only a base in Hugging Face's layout.
        if was_given and self.under and (self.under.layout is HF or self.unmerged != "alone"):
            adapter = recording_base(adapter, str(self.base))
        return replace(unmerged(adapter, base), companions=self._companions())

    def _adapter_and_base(self, own: Mapping[str, Any]) -> tuple[Adapter, Model | None]:
        if self.layout is MEGATRON_LORA:
            stored = read_lora(self.path, own, self.ledger)
            base = self._open_base(stored.run.base)
            return stored.on(base, self.ledger), base
        if self.layout is PEFT:
            adapter = read_adapter(self.path, self.root, own, self.ledger)
        else:
            near = [*self.layout.companion_folders(self.path), self.root, self.root.parent]
            adapter, frozen = adapter_in_save([self.root, *near], own, self.ledger)
            if frozen and not self.unmerged:
                return adapter, self._base_within(frozen, near)
            if frozen:
                leave_base(frozen, self.ledger, "the base that the adapter was trained on")
                self.ledger.warnings.append(
                    "Only the adapter is written. If the run trained or resized any other tensor, merge it instead."
                )
        if self.unmerged == "alone" and self.base is None:
            return adapter, None
        return adapter, self._open_base(
            *map(adapter.config.keys.get, ("base_model_name_or_path", "revision"))
        )

    def _open_base(self, recorded: object, revision: object = None) -> Model:
        if self.base is None:
            self.base = recorded_base(recorded, revision, self.root, self.ledger)
        facts, reading = (
            dict(self.ledger.facts),
            {"config": self.config, "set": self.overrides, "is_base": True},
        )
        if self.unmerged:  # only its headers are needed, and none of it is converted
            self.under = self.reopen(self.base, download=False, **reading)
        else:
            globs = {"drop": self.ledger.drop_globs, "spare_drop": self.ledger.spare_globs}
            self.under = self.reopen(
                self.base, download=self.download, ledger=self.ledger, **globs, **reading
            )
        self.ledger.facts |= facts
        return self.under.model

    def _base_within(self, frozen: Frozen, near: list[Location]) -> Model:
        """The save's own weights are the ones that the adapter was trained on."""
        if self.config is None and self.base is not None:
            self.config = self.base
            self.ledger.warnings.append(
                "The save holds its own base, so --base gives only the config and the tokenizer."
            )
        settings, companions = self._surroundings()
        config = config_near(near[:1] if settings.given else near, settings, self.ledger)
        for name, (stored, tensor) in frozen.items():
            self.ledger.tensors[stored] = tensor
            self.ledger.replace([stored], {name: tensor})
        return replace(read_hf_names(self.ledger, config), companions=companions)


def save_in_place_of_file(path: Location, root: Location) -> tuple[Layout, Location]:
    """Under ZeRO 3 and FSDP, a Trainer may leave the adapter's own file empty or unwritten, beside the shards."""
    others = (layout for layout in LAYOUTS.values() if not layout.adapter and layout is not HF)
    for layout in others if path == root else ():
        if found := layout.recognise(path):
            file = adapter_file(path, root)
            if not (
                file
                and (tensors := read_weights_file(file, Ledger()))
                and all(t.size for t in tensors.values())
            ):
                return layout, found
    return PEFT, root
