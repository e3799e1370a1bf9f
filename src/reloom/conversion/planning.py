"""From an open source to a description of every output file. Nothing here reads or writes a tensor."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reloom.containers.text import json_bytes
from reloom.conversion.report import REPORT_FILE, Report
from reloom.errors import ReloomError
from reloom.layouts.base import Layout, Options
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.model.tokens import NO_TOKENIZER, lacks_tokenizer
from reloom.opening.checkpoints import Source
from reloom.opening.hub import locate
from reloom.steps.merge import erased_updates
from reloom.steps.optimizer_state import ready_to_resume
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOATS, DType
from reloom.tensor.output import OutputFile, Payload

# Neighbouring values of a router's selection bias decide which experts run, and 16 bits would merge them.
_KEPT_IN_FLOAT32 = ("selection.bias", "e_score_correction_bias", "expert_bias")


@dataclass(frozen=True)
class Plan:
    source: Source
    layout: Layout
    model: Model  # as the output should read back
    contents: list[OutputFile]
    report: Report
    rewordings: Mapping[str, Callable[[], str]]

    @cached_property
    def files(self) -> list[OutputFile]:
        """`contents`, and the report."""
        local = [file.path for file in (self.source.root, *self.source.other_folders) if file.is_local]
        stored = self.report.as_stored(self.source.name, [posixpath.dirname(path) for path in local])
        return [*self.contents, OutputFile(REPORT_FILE, [json_bytes(stored)])]

    def reworded(self, report: Report) -> Report:
        """With what was measured while the files were written."""
        changes = [self.rewordings[line]() if line in self.rewordings else line for line in report.changes]
        return replace(report, changes=changes)

    def reporting(self, **changes: Any) -> "Plan":
        return replace(self, report=replace(self.report, **changes))


def plan_conversion(source: Source, layout: Layout, options: Options, dtype: DType | None) -> Plan:
    if layout.write is None:
        raise ReloomError(f"reloom reads {layout.name} but does not write it.", code="usage")
    if layout.adapter and not source.is_adapter:
        raise ReloomError(
            f"--to {layout.name} writes an adapter, and {source.name} is a whole model.", code="usage"
        )
    if source.model.training and (options.quantize or options.like is not None):
        raise ReloomError("--optimizer keeps the master weights, so they cannot be quantised.", code="usage")
    if options.like is not None:
        options = Options(**vars(options) | {"like": locate(options.like, download=False)})
    ledger = source.ledger
    remarks = Remarks(dict(ledger.dropped), list(ledger.changes), list(ledger.warnings))
    model = recentred(source.model, layout.centred(source.model, options), remarks)
    if model.training:
        model = ready_to_resume(model, layout, dtype, remarks)
    elif dtype:
        model = _with_dtype(model, dtype, remarks)
    written = layout.write(model, options, remarks)
    model, own = written.model, {file.name for file in written.files}
    files = [OutputFile(name, [Payload(data)]) for name, data in model.companions.items() if name not in own]
    files += written.files
    if layout.name == "hf" and lacks_tokenizer(model):
        remarks.warnings.append(NO_TOKENIZER)
    if source.is_adapter and not layout.adapter:
        remarks.warnings += erased_updates(source.model, dtype)
    report = Report(
        source=str(source.path),
        source_layout=source.layout.name,
        layout=layout.name,
        details=remarks.facts,
        parameters=sum(tensor.size for tensor in model.weights.values()),
        files={file.name: file.size for file in files},
        changes=remarks.changes,
        warnings=list(dict.fromkeys(remarks.warnings)),
        dropped=remarks.dropped,
        load_flags=list(written.load_flags),
        config=model.hf_config(),
        origins={
            name: list(dict.fromkeys(stored for role in roles for stored in model.origins[role]))
            for name, roles in written.roles.items()
        },
        tensors=len(model.tensors),
        iteration=source.iteration,
        left_behind=source.left_behind(),
    )
    return Plan(source, layout, model, files, report, remarks.rewordings)


def _with_dtype(model: Model, dtype: DType, remarks: Remarks) -> Model:
    tensors, changed, kept = dict(model.weights), set[str](), 0
    for role, tensor in model.weights.items():
        if tensor.dtype == FLOAT32 and dtype.itemsize < 4 and role.endswith(_KEPT_IN_FLOAT32):
            kept += 1
        elif tensor.dtype in FLOATS:
            tensors[role] = cast(tensor, dtype, model.origins[role][0])
            changed.add(tensor.dtype.name)
    if changed := changed - {dtype.name}:
        exception = f"; {kept:,} router biases kept in float32" if kept else ""
        remarks.changes.append(f"{' and '.join(sorted(changed))} cast to {dtype.name}{exception}")
    return replace(model, weights=tensors)
