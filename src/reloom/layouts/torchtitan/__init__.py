"""torchtitan: torch's distributed checkpoint, with its own names, rope order and grouped experts."""

from reloom.layouts.base import Layout
from reloom.layouts.dcp import folders
from reloom.layouts.options import MAX_SHARD_SIZE, choice
from reloom.layouts.torchtitan import names, reading, writing

_RELEASE = choice(
    "titan_release", tuple(names.RELEASES), "Use the names of torchtitan 0.2 (default), 0.3 or 0.4."
)

TORCHTITAN = Layout(
    name="torchtitan",
    summary="torchtitan's distributed checkpoint",
    families=names.MODEL_TYPES,
    recognise=reading.recognise,
    read=reading.read,
    write=writing.write,
    resumes_from="weights",
    options=[MAX_SHARD_SIZE, _RELEASE],
    marks=["config.json"],
    files=folders.FILES,
    saves=folders.saves,
)
