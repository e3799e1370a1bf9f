"""OLMo-core: torch's distributed checkpoint, beside the experiment's config and the trainer's state."""

from reloom.layouts.base import Layout
from reloom.layouts.olmo_core import experiment, folders, optimizer, reading, writing
from reloom.layouts.options import MAX_SHARD_SIZE, PAD_VOCAB_MULTIPLE

OLMO_CORE = Layout(
    name="olmo-core",
    summary="OLMo-core's distributed checkpoint",
    families=experiment.MODEL_TYPES,
    recognise=folders.recognise,
    read=reading.read,
    write=writing.write,
    resumes_from="weights",
    options=[MAX_SHARD_SIZE, PAD_VOCAB_MULTIPLE, optimizer.TOKENS_PER_STEP],
    marks=folders.MARKS,
    files=folders.FILES,
    saves=folders.saves,
)
