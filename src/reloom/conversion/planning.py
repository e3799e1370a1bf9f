"""From an open source to a description of every output file. Nothing here reads or writes a tensor."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reloom.containers.text import json_bytes
from reloom.conversion.privacy import publishable
from reloom.conversion.report import Report
from reloom.errors import ReloomError
from reloom.layouts.base import Layout
from reloom.model.model import Model
from reloom.model.remarks import Change
from reloom.model.source import Source
from reloom.opening.companions import left_behind
from reloom.opening.stored_report import REPORT_FILE
from reloom.steps import prepared
from reloom.steps.base import Target
from reloom.tensor.output import OutputFile, Payload


@dataclass(frozen=True)
class Plan:
    source: Source
    layout: Layout
    model: Model  # as the output should read back
    contents: list[OutputFile]
    report: Report
    changes: Sequence[Change]

    @cached_property
    def files(self) -> list[OutputFile]:
        local = [file.path for file in (self.source.root, *self.source.other_folders) if file.is_local]
        stored = self.report.as_stored(self.source.name, [posixpath.dirname(path) for path in local])
        return [*self.contents, OutputFile(REPORT_FILE, [json_bytes(stored)])]

    def measured(self, report: Report) -> Report:
        """Adds what was measured while the files were written."""
        return replace(report, changes=[change.measured() or change.text for change in self.changes])

    def reporting(self, **changes: Any) -> "Plan":
        return replace(self, report=replace(self.report, **changes))


def plan_conversion(opened: Model, target: Target) -> Plan:
    source, layout = opened.source, target.layout
    if layout.write is None:
        raise ReloomError(f"reloom reads {layout.name} but does not write it.", code="usage")
    if layout.adapter and not source.is_adapter:
        raise ReloomError(
            f"--to {layout.name} writes an adapter, and {source.name} is a whole model.", code="usage"
        )
    model = prepared(publishable(opened), target)
    written = layout.write(model, target.options, remarks := model.remarks)
    remarks.require_accepted(target.accept)
    model, own = written.model, {file.name for file in written.files}
    carried = {name: data for name, data in model.companions.items() if name not in own}
    files = [*(OutputFile(name, [Payload(data)]) for name, data in carried.items()), *written.files]
    report = Report(
        source=str(source.path),
        source_layout=source.layout,
        layout=layout.name,
        details=remarks.facts,
        parameters=sum(tensor.size for tensor in model.weights.values()),
        files={file.name: file.size for file in files},
        changes=[change.text for change in remarks.changes],
        warnings=remarks.warnings,
        dropped=remarks.dropped,
        load_flags=list(written.load_flags),
        config=model.hf_config(),
        origins={
            name: list(dict.fromkeys(stored for role in roles for stored in model.origins[role]))
            for name, roles in written.roles.items()
        },
        tensors=len(model.tensors),
        iteration=source.iteration,
        adapters=list(source.adapters),
        sources=list(map(dict, source.made_from)),
        steps=list(map(dict, source.steps)),
        left_behind=left_behind(opened),
        carried=list(carried),
        accepted=sorted({kind.name for kind, _ in remarks.differences}),
    )
    return Plan(source, layout, replace(model, companions=carried), files, report, remarks.changes)
