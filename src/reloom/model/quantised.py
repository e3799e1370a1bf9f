"""FP8, MXFP4 and INT4 weights become ordinary ones; every other quantisation is refused."""

from collections.abc import Container
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.compressed import decompress, is_compressed
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Dequantised
from reloom.tensor.dtypes import BFLOAT16, BYTE, FLOAT8_E8M0, FLOAT8S, FLOATS, SIGNED_BYTE
from reloom.tensor.fp4 import GROUP, Mxfp4
from reloom.tensor.lazy import Tensor, stack

_SCALE = "_scale_inv"  # despite the name, weights are multiplied by it
_FLOAT8S = frozenset(FLOAT8S)
EXPERT_DTYPE = "expert_dtype"  # by which DeepSeek-V4's config says that its experts are FP4


def sibling_scale(weight: str) -> str:
    """DeepSeek-V4's name for the scales."""
    return weight.removesuffix("weight") + "scale"


def scale_of(weight: str, names: Container[str]) -> str | None:
    spellings = [weight + _SCALE, *[sibling_scale(weight)] * weight.endswith(".weight")]
    return next((name for name in spellings if name in names), None)


def dequantise(ledger: Ledger, config: Config) -> dict[str, Any]:
    """Replaces each FP8 weight and its scales by their product. Returns the config of the result."""
    plain = dict(config)
    quantisation = plain.pop("quantization_config", None)
    if is_compressed(quantisation):
        decompress(ledger, quantisation)
        quantisation = None
    is_mxfp4 = isinstance(quantisation, dict) and quantisation.get("quant_method") == "mxfp4"
    if is_mxfp4 and any(name.endswith("_proj_blocks") for name in ledger.tensors):
        _dequantise_mxfp4(ledger)
        quantisation = None
    if isinstance(quantisation, dict) and quantisation.get("quant_method") == "fp8":
        _dequantise_fp4_experts(ledger)
        plain.pop(EXPERT_DTYPE, None)
    weights = [name for name, tensor in ledger.tensors.items() if tensor.dtype in _FLOAT8S]
    weights = [name for name in weights if not name.endswith((_SCALE, ".scale"))]
    if quantisation is None and not weights:
        return plain
    block = _block_size(quantisation, weights)
    for name in weights:
        if not (scale := scale_of(name, ledger.tensors)):
            raise ReloomError(f"{name} is FP8, but its scales, {name}{_SCALE}, are missing.")
        product = _product(name, ledger.tensors[name], ledger.tensors[scale], block)
        ledger.replace([name, scale], {name: product})
    if unused := [n for n, t in ledger.tensors.items() if n.endswith(_SCALE) or t.dtype in _FLOAT8S]:
        raise ReloomError(f"These scales belong to no FP8 weight: {some(unused)}.")
    if weights:
        ledger.changes.append(
            f"{len(weights):,} FP8 weights dequantised, to bfloat16 unless --dtype says otherwise"
        )
    return plain


def _block_size(quantisation: object, weights: list[str]) -> Shape:
    match quantisation:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return min(rows, 1 << 48), min(columns, 1 << 48)
        case None:
            raise ReloomError(
                f"{weights[0]} is FP8, but the config has no quantization_config to explain it."
            )
        case {"quant_method": "fp8"}:
            method = "FP8 whose weight_block_size is not two sizes"
        case {"quant_method": str(name)}:
            method = name
        case _:
            method = "an unnamed method"
    raise ReloomError(
        f"The model is quantised with {method}. reloom dequantises FP8, gpt-oss's MXFP4 and "
        "compressed-tensors' INT4 only; convert the unquantised model."
    )


def _product(name: str, codes: Tensor, scales: Tensor, block: Shape) -> Tensor:
    grid = (
        *codes.shape[:-2],
        *(-(-size // step) for size, step in zip(codes.shape[-2:], block, strict=False)),
    )
    if len(codes.shape) not in (2, 3) or scales.shape != grid or scales.dtype not in (*FLOATS, FLOAT8_E8M0):
        raise ReloomError(
            f"The scales of {name} are {scales.dtype.name} {list(scales.shape)}, but blocks of {list(block)} in "
            f"{list(codes.shape)} need floating-point scales of {list(grid)}."
        )
    if len(codes.shape) == 3:  # experts, fused
        return stack(
            [_product(name, *pair, block) for pair in zip(codes.unstack(), scales.unstack(), strict=True)]
        )
    return Dequantised(codes.shape, BFLOAT16, codes, scales, block, name)


def _dequantise_mxfp4(ledger: Ledger) -> None:
    """gpt-oss stores a layer's experts as `X_blocks` and `X_scales`, [out, in], where the plain `X` is [in, out]."""
    names = [name.removesuffix("_blocks") for name in ledger.tensors if name.endswith("_blocks")]
    for name in names:
        codes, scales = ledger.tensors[f"{name}_blocks"], ledger.tensors.get(f"{name}_scales")
        if scales is None:
            raise ReloomError(f"{name}_blocks is MXFP4, but its scales, {name}_scales, are missing.")
        is_whole = len(scales.shape) == 3 and codes.size and codes.shape == (*scales.shape, GROUP // 2)
        if not is_whole or (codes.dtype, scales.dtype) != (BYTE, BYTE):
            raise ReloomError(
                f"{name}_blocks is {codes.dtype.name} {list(codes.shape)} and its scales {scales.dtype.name} "
                f"{list(scales.shape)}, but MXFP4 has uint8 [experts, rows, groups, 16] and [experts, rows, groups]."
            )
        experts, rows, groups = scales.shape
        matrices = [
            Mxfp4((rows, groups * GROUP), BFLOAT16, *pair, name).transpose()
            for pair in zip(
                codes.reshape((experts, rows, groups * GROUP // 2)).unstack(), scales.unstack(), strict=True
            )
        ]
        ledger.replace([f"{name}_blocks", f"{name}_scales"], {name: stack(matrices)})
    if unused := [name for name in ledger.tensors if name.endswith("_proj_scales")]:
        raise ReloomError(f"These scales belong to no MXFP4 weight: {some(unused)}.")
    if names:
        ledger.changes.append(
            f"{len(names):,} MXFP4 tensors dequantised to bfloat16, which holds their values exactly"
        )


def _dequantise_fp4_experts(ledger: Ledger) -> None:
    """Beside its FP8, DeepSeek-V4 has MXFP4 in matrices of signed bytes."""
    packed = [
        n for n, tensor in ledger.tensors.items() if tensor.dtype == SIGNED_BYTE and n.endswith(".weight")
    ]
    for name in packed:
        if not (scale := scale_of(name, ledger.tensors)):
            raise ReloomError(f"{name} is int8, as packed FP4 is, but its scales are missing.")
        codes, scales = ledger.tensors[name], ledger.tensors[scale]
        rows, groups = scales.shape if len(scales.shape) == 2 else (0, 0)
        if not codes.size or codes.shape != (rows, groups * GROUP // 2) or scales.dtype != FLOAT8_E8M0:
            raise ReloomError(
                f"{name} is int8 {list(codes.shape)} and its scales {scales.dtype.name} {list(scales.shape)}, "
                f"but packed FP4 has one float8_e8m0fnu for every {GROUP // 2} bytes of a row."
            )
        ledger.replace([name, scale], {name: Mxfp4((rows, groups * GROUP), BFLOAT16, codes, scales, name)})
    if packed:
        ledger.changes.append(
            f"{len(packed):,} FP4 weights dequantised to bfloat16, which holds their values exactly"
        )
