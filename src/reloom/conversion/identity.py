"""What makes two runs the same conversion, so that one may finish the other's work."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from reloom.errors import ReloomError, some
from reloom.families.plugins import code_of_plugin
from reloom.model.source import Source
from reloom.publish.jobs import Job
from reloom.storage.location import Location

_DECIDE_NO_FILE = {"__pycache__", "cli", "live", "fusion", "expert_choice", "kernels", "native"}
_SAMPLED_FILES, _SAMPLE_BYTES = 4, 4096


def fingerprint(source: Source, options: Mapping[str, object]) -> str:
    """It is stored in the output, so that a retry knows it for its own, even after the run was moved.

    Two runs may have files of one size and time, so some bytes of the largest count too. `--check` changes no byte.
    """
    root = f"{source.root.path}/"
    stamps = sorted(
        (f.path.removeprefix(root) if f.path.startswith(root) else f.name, f.stamp()) for f in source.files
    )
    deciding = {name: value for name, value in options.items() if name != "check"}
    found = hashlib.sha256(json.dumps([stamps, deciding], default=str, sort_keys=True).encode())
    sizes = {file: file.files.size(file.path) for file in source.files if file.is_local}
    for file in sorted(sizes, key=lambda file: (sizes[file], file.path))[-_SAMPLED_FILES:]:
        found.update(file.read(sizes[file] // 2, min(_SAMPLE_BYTES, sizes[file] // 2)))
    return found.hexdigest()


def identify(
    source: Mapping[str, str], options: Mapping[str, object], jobs: Sequence[Job], model_type: object = None
) -> dict[str, Any]:
    plan = hashlib.sha256(_code() + code_of_plugin(model_type))
    for job in jobs:
        plan.update(repr((job.file, job.offset, job.size)).encode())
        for piece in job.pieces:
            if isinstance(piece, bytes):
                plan.update(piece)
    return {
        "source": dict(source),
        "options": json.loads(json.dumps(options, default=str)),  # as the journal will give them back
        "plan": plan.hexdigest(),
        "code": _code().hex(),
        "bytes": sum(job.size for job in jobs),
    }


@cache
def _code() -> bytes:
    """Hashes all the code that can decide an output's bytes. A version number stays the same from commit to commit."""
    code = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - _DECIDE_NO_FILE)
        for name in sorted(name for name in names if name.endswith((".py", ".zip"))):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                code.update(file.read())
    return code.digest()


def _differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def is_of_this_version(identity: Mapping[str, Any]) -> bool:
    return identity.get("code") == _code().hex()


def require_same(before: Mapping[str, Any], now: Mapping[str, Any], destination: Location) -> None:
    if options := _differing(before["options"], now["options"]):
        change = "the options have changed: " + some(
            f"--{name.strip('_').replace('_', '-')} was {before['options'].get(name) or 'not given'}"
            for name in options
        )
    elif files := _differing(before["source"], now["source"]):
        change = f"the source has changed: {some(files, 3)}"
    elif before["plan"] != now["plan"]:
        change = "the output would be another"
    else:
        return
    raise ReloomError(
        f"The conversion to {destination} cannot be resumed, as {change}.\n"
        "To start again, give --overwrite in place of --resume.",
        code="cannot_resume",
    )
