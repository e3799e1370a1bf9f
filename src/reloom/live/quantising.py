"""Block FP8 and MXFP4 on a tensor's own device, with the bits that `convert` writes."""

import torch
from torch.nn.functional import pad

from reloom.errors import ReloomError
from reloom.layouts.hf.recipes import SCALE, Recipe
from reloom.live.on_device import torch_dtype
from reloom.tensor.fp4 import GROUP, LARGEST_SAFE_SCALE, MAGNITUDES
from reloom.tensor.quantising import Fp8Scheme

_FP8 = torch.float8_e4m3fn


def quantised(name: str, values: torch.Tensor, recipe: Recipe) -> dict[str, torch.Tensor]:
    """The codes and the scales, under their names."""
    if recipe.forms:
        raise ReloomError("`stream` quantises to block FP8 and MXFP4 only. `convert` writes this scheme.")
    is_fp8 = recipe.fp8 and name not in recipe.fp4
    fits = values.dim() == (2 if recipe.fp8 else 3) and (is_fp8 or values.shape[1] % GROUP == 0)
    if not fits or not values.is_floating_point():
        raise ReloomError(
            f"{name} is {values.dtype} {list(values.shape)}, which this scheme has no form for."
        )
    if name in recipe.fp4:
        codes, exponents = _mxfp4(name, values)
        scale = recipe.stored_name(name, SCALE)
        return {name: codes.flatten(1).view(torch.int8), scale: exponents.view(torch.float8_e8m0fnu)}
    if recipe.fp8:
        return dict(zip((name, recipe.stored_name(name, SCALE)), _fp8(name, values, recipe.fp8), strict=True))
    blocks, scales = zip(*(_mxfp4(name, expert.T) for expert in values), strict=True)
    return {f"{name}_blocks": torch.stack(blocks), f"{name}_scales": torch.stack(scales)}


def _fp8(name: str, values: torch.Tensor, scheme: Fp8Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, columns), (height, width) = values.shape, scheme.block
    blocks = pad(values.float(), (0, -columns % width, 0, -rows % height))
    blocks = blocks.view(-1, height, blocks.shape[1] // width, width)
    peaks, largest = _peaks(name, blocks, (1, 3)), torch.finfo(_FP8).max
    dtype = torch_dtype(scheme.scale_dtype)
    least = torch.finfo(dtype if dtype == torch.float16 else torch.float32).tiny
    # CUDA multiplies by the reciprocal of a number, which rounds otherwise, but divides by a tensor.
    scales = torch.where(peaks > 0, (peaks / peaks.new_tensor(largest)).clamp(min=least), 1)
    scales = (scales.double().log2().ceil().exp2() if scheme.powers_of_two else scales).to(dtype)
    codes = blocks.div_(scales.float()).clamp_(-largest, largest).to(_FP8)
    return codes.flatten(2).flatten(0, 1)[:rows, :columns].contiguous(), scales[:, 0, :, 0].contiguous()


def _mxfp4(name: str, matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = matrix.float().reshape(len(matrix), -1, GROUP)
    rounded_up = (
        _peaks(name, groups, (2,)).view(torch.int32) + 0x3FFFFF
    ) >> 23  # if the mantissa is above 1.5
    exponents = (rounded_up - 2).clamp(0, LARGEST_SAFE_SCALE)
    scaled = (groups.abs() * ((254 - exponents) << 23).view(torch.float32)).contiguous()
    magnitudes = scaled.new_tensor(MAGNITUDES)
    halfway = (magnitudes[:-1] + magnitudes[1:]) / 2
    low, high = (torch.bucketize(scaled, halfway, out_int32=True, right=right) for right in (False, True))
    codes = (torch.where(low % 2 == 1, high, low) + 8 * groups.signbit()).to(torch.uint8)  # ties go to even
    return codes[..., ::2] | codes[..., 1::2] << 4, exponents[..., 0].to(torch.uint8)


def _peaks(name: str, blocks: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    peaks = blocks.abs().amax(axes, keepdim=True)
    if not peaks.isfinite().all():
        raise ReloomError(f"{name} holds NaN or infinity, which cannot be quantised.")
    return peaks
