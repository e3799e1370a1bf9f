"""mlx-lm's adapters: adapter_config.json beside `adapters.safetensors`, with a LoRA, a DoRA or whole layers."""

from reloom.families import FAMILIES
from reloom.layouts.base import Layout
from reloom.layouts.mlx_lora.folders import WEIGHTS, recognise, saves
from reloom.layouts.peft.reading import ADAPTER_CONFIG
from reloom.model.deferred import OnFirstUse

MLX_LORA = Layout(
    name="mlx-lora",
    summary="an adapter of mlx-lm, merged into its --base or written unmerged",
    families=[*FAMILIES, "*"],
    recognise=recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    adapter="with its base",
    marks=[ADAPTER_CONFIG],
    files=[ADAPTER_CONFIG, WEIGHTS],
    saves=saves,
)
