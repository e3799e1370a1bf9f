"""OLMo-core: torch's distributed checkpoint, beside the experiment's config and the trainer's state."""

from reloom.errors import require_count
from reloom.layouts.base import Layout
from reloom.layouts.olmo_core import folders
from reloom.layouts.options import MAX_SHARD_SIZE, PAD_VOCAB_MULTIPLE, Option
from reloom.model.config import MAX_SETTING
from reloom.model.deferred import OnFirstUse

# A save records no family, so it is read as the first of these that computes the same.
_MODEL_TYPES = """olmo2 olmo3 flex_olmo olmoe llama mistral qwen3 mixtral qwen3_moe gemma gemma3_text phi3 smollm3
    exaone4 ernie4_5 minimax_m2"""
MODEL_TYPES = tuple(_MODEL_TYPES.split())
_TOKENS_PER_STEP = Option(
    "tokens_per_step",
    "N",
    "With --optimizer, the tokens in a step of the run so far, from which OLMo-core's count is made.",
    lambda flag, value: require_count(flag, value, MAX_SETTING),
    int,
)

OLMO_CORE = Layout(
    name="olmo-core",
    summary="OLMo-core's distributed checkpoint",
    families=MODEL_TYPES,
    recognise=folders.recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    resumes_from="weights",
    options=[MAX_SHARD_SIZE, PAD_VOCAB_MULTIPLE, _TOKENS_PER_STEP],
    marks=folders.MARKS,
    files=folders.FILES,
    saves=folders.saves,
)
