"""Believes what a save's files say of their own rank and step."""

import re

from reloom.containers.dcp import METADATA, Dcp
from reloom.containers.dcp_rewriting import rewritten_file
from reloom.containers.torch_file import TorchFile
from reloom.errors import ReloomError, some
from reloom.model.remarks import Difference, Remarks
from reloom.storage.location import Location

MIXED_FILES = Difference(
    "mixed-files",
    "The files show signs of being from different steps or ranks, though a run can also leave them so.",
    "Copy the save again, let the run finish it, or take another. Accept it if the message describes your run.",
)

_STEPS_READ_IN_A_FILE = 4


def require_own_name(file: Location, saved: TorchFile, identity: re.Pattern[str]) -> None:
    """torch.save names the folder inside its zip after the file. `identity` finds what a name says of its content."""
    inner = saved.members[0].name.partition("/")[0] if saved.members else ""
    was, now = identity.search(inner), identity.search(file.name)
    if was and now and was[0] != now[0]:
        raise ReloomError(
            f"{file} was saved as {inner:.200}. The files were swapped, or one was copied over another.",
            code="damaged",
        )


def being_rewritten(folder: Location) -> str:
    """Gives the reason to think so of a distributed checkpoint, if there is one."""
    name = rewritten_file(folder)
    return name and f"{name} was written after {METADATA}, as when a restarted run saves this step again"


def judge_dcp(dcp: Dcp, folder: Location, remarks: Remarks) -> None:
    """Two saves of one model have the same chunks in the same places, so their files fit each other's metadata."""
    if reason := being_rewritten(folder):
        remarks.differ(
            MIXED_FILES, f"{reason}. If the save was only copied back, `touch {METADATA}` settles it."
        )
    if dcp.overlong:
        remarks.differ(
            MIXED_FILES,
            f"{METADATA} describes less than {some(dcp.overlong)} holds, as if it were another's file.",
        )
    steps: dict[str, list[float]] = {}
    for chunk in (chunk for chunk in dcp.chunks if chunk.key.endswith(".step") and not chunk.shape):
        if len(found := steps.setdefault(chunk.item.file.name, [])) < _STEPS_READ_IN_A_FILE:
            found.append(float(chunk().read().item()))
    first = next(iter(steps), "")
    if other := next((name for name in steps if set(steps[name]).isdisjoint(steps[first])), None):
        remarks.differ(
            MIXED_FILES,
            f"The optimizer is at step {steps[first][0]:.0f} in {first}, and at {steps[other][0]:.0f} in {other}. "
            "Unless some parameters joined the run later, they are not of one save.",
        )
