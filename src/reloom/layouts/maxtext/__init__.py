"""MaxText: Orbax saves, with layers scanned into one array and scales folded into the weights."""

from reloom.layouts.base import Layout
from reloom.layouts.maxtext import folders
from reloom.layouts.options import switch
from reloom.model.deferred import OnFirstUse

# Each model type has MaxText's `decoder_block` beside it.
BLOCKS = {
    "llama": "llama2",
    "mistral": "mistral",
    "mixtral": "mixtral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "deepseek_v3": "deepseek",
    "gpt_oss": "gpt_oss",
}

MAXTEXT = Layout(
    name="maxtext",
    summary="MaxText's Orbax save",
    families=tuple(BLOCKS),
    recognise=folders.recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    read_config=OnFirstUse(f"{__name__}.run_flags:read_config"),
    options=[switch("unscanned", "Give each layer its own arrays, for a run with scan_layers=false.")],
    resumes_from="weights",
    lacks_rates=True,
    marks=["config.json"],
    files=["config.json"],
    saves=folders.saves,
    load_argument=folders.load_argument,
)
