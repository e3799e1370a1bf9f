"""torchtitan 0.2: torch's distributed checkpoint, with its own names, rope order and grouped experts."""

from reloom.layouts.base import Layout
from reloom.layouts.dcp import folders
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.layouts.torchtitan import names, reading, writing

TORCHTITAN = Layout(
    name="torchtitan",
    summary="torchtitan 0.2's distributed checkpoint",
    families=names.MODEL_TYPES,
    recognise=reading.recognise,
    read=reading.read,
    write=writing.write,
    resumes_from="weights",
    options=[MAX_SHARD_SIZE],
    marks=["config.json"],
    files=folders.FILES,
    saves=folders.saves,
)
