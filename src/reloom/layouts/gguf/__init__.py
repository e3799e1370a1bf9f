"""GGUF, which llama.cpp, Ollama and LM Studio load. Its tables are imported only when a file is read or written."""

from dataclasses import replace

from reloom.layouts.base import Layout
from reloom.layouts.gguf.folders import ADAPTER_FILE, MARKS, PROJECTOR_FILE, recognise, recognise_adapter
from reloom.layouts.options import MAX_SHARD_SIZE, choice
from reloom.model.deferred import OnFirstUse

FILE_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k", "mxfp4")
_TEXT = """llama mistral mixtral smollm3 granite phi3 qwen2 qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text
    gemma2 gemma3_text gemma4_text gpt_oss deepseek_v2 deepseek_v3 glm4_moe nemotron_h gpt2 bert t5 mt5"""
_VISION = "gemma3 qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe"
_FAMILIES = (*_TEXT.split(), *_VISION.split())
_TYPE = choice("quantize", FILE_TYPES, f"In GGUF, {', '.join(FILE_TYPES)}.")
# llama.cpp's users know these names in capitals.
_QUANTIZE = replace(_TYPE, parse=lambda flag, value: _TYPE.parse(flag, str(value).lower()))


GGUF = Layout(
    name="gguf",
    summary="GGUF, for llama.cpp, Ollama and LM Studio",
    families=_FAMILIES,
    recognise=recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    centred=lambda model, options: model.centred,  # The writer adds the one after `--dtype`, in float32.
    quantises=True,
    options=[MAX_SHARD_SIZE, _QUANTIZE],
    marks=MARKS,
    files=[*MARKS, "model-?????-of-?????.gguf", PROJECTOR_FILE],
)

GGUF_LORA = Layout(
    name="gguf-lora",
    summary="a LoRA adapter for llama.cpp's --lora",
    families=_FAMILIES,
    recognise=recognise_adapter,
    read=OnFirstUse(f"{__name__}.lora:read"),
    write=OnFirstUse(f"{__name__}.lora:write"),
    adapter="with its base",
    marks=[ADAPTER_FILE],
    files=[ADAPTER_FILE],
)
