"""A PEFT folder: adapter_config.json and the adapter's tensors, which are read together with a base model."""

from reloom.families import FAMILIES
from reloom.layouts.base import Layout
from reloom.layouts.options import choice
from reloom.layouts.peft.engines import ENGINES
from reloom.layouts.peft.reading import ADAPTER_CONFIG, ADAPTER_FILES, read, recognise
from reloom.layouts.peft.writing import write

PEFT = Layout(
    name="peft",
    summary="a LoRA or DoRA adapter, merged into its --base or written unmerged",
    families=[*FAMILIES, "*"],
    recognise=recognise,
    read=read,
    write=write,
    options=[choice("for_", tuple(ENGINES), "Who will serve an adapter: vllm or sglang.")],
    resumes_from="weights",
    resumes_adapters=True,
    adapter="alone",
    marks=[ADAPTER_CONFIG],
    files=[ADAPTER_CONFIG, *ADAPTER_FILES],
)
