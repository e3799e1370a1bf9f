"""Which tensors `--quantize` and `--like` quantise, in which scheme, and the config that says so."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.plugins import family_named
from reloom.layouts.hf.reading import stored_tensors
from reloom.model.compressed import decompress, is_compressed, stated_blocks
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.quantised import EXPERT_DTYPE, scale_of, sibling_scale
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Dequantised
from reloom.tensor.dtypes import FLOAT8_E4M3, FLOAT8_E5M2, FLOAT8_E8M0, FLOATS, SIGNED_BYTE, DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.quantising import Fp8Scheme

SCALE = "_scale_inv"

# The published models spare embeddings, heads, routers, towers, and the small matrices that steer others.
_PROJECTION = re.compile(
    r"(.*\.)?layers\.\d+\.(.*\.)?(?!eh_proj|weights_proj)"
    r"(\w+_proj|kv_a_proj_with_mqa|in_proj_(qkvz|qkv|z)|w[123]|wq_b|wk|query_key_value|dense\w*)\.weight"
)
_IN_A_TOWER = re.compile(r"(model\.)?(visual|vision_tower)\.")
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")
_SPARED_BY_GPT_OSS = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]
_LARGEST_BLOCK = 1024


@dataclass(frozen=True)
class Form:
    """How a model in compressed-tensors, or in FP8 without blocks, stores one weight."""

    is_int4: bool
    block: Shape  # 0 stands for a whole side
    scale_dtype: DType
    scale_ending: str
    scale_axes: int
    shape_dtype: DType | None  # of `weight_shape`, if it is stored


@dataclass(frozen=True)
class Recipe:
    names: list[str]
    fp8: Fp8Scheme | None  # or else MXFP4, unless there are `forms`
    config: dict[str, Any]
    forms: Mapping[str, Form] = field(default_factory=dict)
    fp4: frozenset[str] = (
        frozenset()
    )  # of the `names`, the experts that DeepSeek-V4 has in FP4 beside its FP8
    has_sibling_scales: bool = False

    def stored_name(self, name: str, ending: str) -> str:
        return sibling_scale(name) if self.has_sibling_scales and ending == SCALE else name + ending

    def described(self, config: Config) -> dict[str, Any]:
        """`config`, for the quantised model."""
        plain = {key: value for key, value in config.items() if key != EXPERT_DTYPE}
        return plain | {"quantization_config": self.config} | ({EXPERT_DTYPE: "fp4"} if self.fp4 else {})


def usual_recipe(method: str, tensors: Mapping[str, Tensor], config: Config) -> Recipe:
    model_type = config.get("model_type")
    if method == "mxfp4":
        if model_type != "gpt_oss":
            raise ReloomError(
                f"--quantize mxfp4 is gpt-oss's form, and nothing loads a {model_type} in it. Use fp8."
            )
        names = list(filter(_STACK.fullmatch, tensors))
        return Recipe(names, None, {"modules_to_not_convert": _SPARED_BY_GPT_OSS, "quant_method": "mxfp4"})
    if stacks := [name for name, tensor in tensors.items() if "experts" in name and len(tensor.shape) == 3]:
        advice = " Use --quantize mxfp4." * (model_type == "gpt_oss")
        raise ReloomError(
            f"--quantize fp8 needs experts stored one by one, and {stacks[0]} is a stack.{advice}"
        )
    has_unknown_tower = family_named(model_type) is None and {"vision_config", "audio_config"} & config.keys()
    if has_unknown_tower or model_type == "deepseek_v4":
        raise ReloomError(
            f"reloom does not know which tensors of a {model_type} are usually FP8. Use --like MODEL."
        )
    matrices = [
        name for name, tensor in tensors.items() if len(tensor.shape) == 2 and name.endswith(".weight")
    ]
    chosen = [name for name in matrices if _PROJECTION.fullmatch(name) and not _IN_A_TOWER.match(name)]
    spared = [name.removesuffix(".weight") for name in {*matrices} - {*chosen}]
    scheme = Fp8Scheme()
    written = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
    lists = {"weight_block_size": list(scheme.block), "modules_to_not_convert": sorted({*spared, "lm_head"})}
    return Recipe(chosen, scheme, written | lists)


def recipe_like(model: Location, tensors: Mapping[str, Tensor]) -> Recipe:
    """From the config and the headers of `model`."""
    if not (model / "config.json").is_file():
        raise ReloomError(
            f"--like {model} is no Hugging Face folder: it has no config.json.", code="not_found"
        )
    config: Any = read_json(model / "config.json").get("quantization_config")
    if is_compressed(config):
        return _compressed_like(model, config, tensors)
    match config:
        case {"quant_method": "mxfp4"}:
            block = None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            0 < min(rows, columns) <= max(rows, columns) <= _LARGEST_BLOCK
        ):
            if config.get("activation_scheme", "dynamic") != "dynamic":
                raise ReloomError(
                    f"--like {model} has static scales for activations, which need calibration data."
                )
            block = rows, columns
        case _:
            method = config.get("quant_method") if isinstance(config, dict) else None
            found = f"is quantised with {method!s:.40}" if method else "is not quantised"
            raise ReloomError(
                f"--like {model} {found}. reloom writes FP8, MXFP4 and compressed-tensors' INT4 only."
            )
    theirs = stored_tensors(model)
    if block is not None:
        return _block_fp8_like(model, config, block, theirs, tensors)
    names = [name for name in tensors if f"{name}_blocks" in theirs]
    _require_same_kind(model, tensors, {*theirs, *names})
    return Recipe(names, None, config)


def _block_fp8_like(
    model: Location,
    config: dict[str, Any],
    block: Shape,
    theirs: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
) -> Recipe:
    scales = {name: scale for name in tensors if (scale := scale_of(name, theirs)) and scale not in tensors}
    _require_same_kind(model, tensors, {*theirs, *scales})
    codes = {name: theirs[name].dtype if name in theirs else None for name in scales}
    fp4 = frozenset(n for n in scales if (codes[n], theirs[scales[n]].dtype) == (SIGNED_BYTE, FLOAT8_E8M0))
    fp8 = [name for name in scales if name not in fp4]
    if odd := [name for name in fp8 if codes[name] != FLOAT8_E4M3]:
        raise ReloomError(f"--like {model} has scales for {some(odd)}, but no weights in float8_e4m3fn.")
    dtype = theirs[scales[fp8[0]]].dtype if fp8 else FLOAT8_E8M0
    if dtype not in (*FLOATS, FLOAT8_E8M0):
        raise ReloomError(f"--like {model} has scales in {dtype.name}, which reloom does not write.")
    scheme = Fp8Scheme(block, dtype, dtype == FLOAT8_E8M0 or config.get("scale_fmt") == "ue8m0")
    has_siblings = not any(scale.endswith(SCALE) for scale in scales.values())
    return Recipe(list(scales), scheme, config, fp4=fp4, has_sibling_scales=has_siblings)


def _require_same_kind(model: Location, tensors: Mapping[str, Tensor], theirs: Collection[str]) -> None:
    matrices = (name for name, tensor in tensors.items() if len(tensor.shape) > 1)
    if undecided := [
        n for n in matrices if n not in theirs and n != "lm_head.weight"
    ]:  # which may be tied there
        raise ReloomError(f"--like {model} is another kind of model: it has no {some(undecided)}.")


def _compressed_like(model: Location, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> Recipe:
    stored, ledger = stored_tensors(model), Ledger()
    ledger.add(stored)
    try:
        decompress(ledger, config)
    except ReloomError as refusal:
        raise ReloomError(
            f"--like {model} is in a form that reloom does not write. {refusal}", code=refusal.code
        ) from None
    if ledger.dropped:
        raise ReloomError(f"--like {model} has {some(ledger.dropped, 1)}, which need calibration data.")
    if config.get("sparsity_config"):
        raise ReloomError(f"--like {model} is sparse, which reloom does not make a model.")
    _require_same_kind(model, tensors, ledger.tensors)
    stated = stated_blocks(config)
    forms = {}
    for name in tensors:
        if not isinstance(theirs := ledger.tensors.get(name), Dequantised):
            continue
        if theirs.codes.dtype == FLOAT8_E5M2:
            raise ReloomError(f"--like {model} has {name} in float8_e5m2, which reloom does not write.")
        # One group or block may happen to cover a side of their weight, and not of this one.
        fitting = [
            b
            for b in sorted(stated)
            if all(min(*pair) == own for *pair, own in zip(b, theirs.shape, theirs.block, strict=True))
        ]
        block = (
            theirs.block
            if theirs.block in stated
            else fitting[0]
            if fitting
            else (int(theirs.block[0] == 1), 0)
        )
        ending = next(end for end in ("_scale", SCALE) if name + end in stored)
        scales, shape = stored[name + ending], stored.get(f"{name}_shape")
        is_int4 = theirs.codes.dtype != FLOAT8_E4M3
        forms[name] = Form(
            is_int4, block, scales.dtype, ending, len(scales.shape), shape.dtype if shape else None
        )
    return Recipe(list(forms), None, config, forms)
