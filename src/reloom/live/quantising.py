"""Quantises a live tensor to the bits that `convert` writes: FP8 and MXFP4 on its own device."""

from collections.abc import Iterator, Mapping

import torch
from torch.nn.functional import pad

from reloom.errors import ReloomError
from reloom.kernels.arrays import from_torch, to_torch
from reloom.live.on_device import torch_dtype
from reloom.quant.base import Form
from reloom.quant.block_fp8 import BlockFp8, scale_name
from reloom.quant.compressed_tensors import Grouped
from reloom.quant.mxfp4 import GROUP, LARGEST_SAFE_SCALE, MAGNITUDES, Mxfp4Experts

_FP8 = torch.float8_e4m3fn


def quantised(
    pairs: Iterator[tuple[str, torch.Tensor]], forms: Mapping[str, Form]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Holds weights back only until those that they share a scale with have come."""
    waiting: dict[str, torch.Tensor] = {}
    for name, values in pairs:
        waiting[name] = values
        if all(peer in waiting for each in waiting if each in forms for peer in forms[each].peers):
            for each, held in waiting.items():
                yield from _encoded(each, waiting, forms[each]).items() if each in forms else [(each, held)]
            waiting = {}


def _encoded(name: str, held: Mapping[str, torch.Tensor], form: Form) -> dict[str, torch.Tensor]:
    values = held[name]
    if isinstance(form, Grouped) and form == Grouped(False, (1, 0), form.scale_dtype):
        form = BlockFp8((1, values.shape[1]), form.scale_dtype, ending="weight_scale")
    if isinstance(form, BlockFp8) and values.dim() == 2:
        return dict(zip((name, scale_name(name, form.ending)), _fp8(name, values, form), strict=True))
    if isinstance(form, Mxfp4Experts):
        blocks, scales = zip(*(_mxfp4(name, expert.T) for expert in values), strict=True)
        return {f"{name}_blocks": torch.stack(blocks), f"{name}_scales": torch.stack(scales)}
    stored = (
        form.among({peer: from_torch(held[peer].cpu()) for peer in form.peers})
        .encode(name, from_torch(values.cpu()))
        .stored
    )
    return {own: to_torch(part).to(values.device) for own, part in stored.items()}


def _fp8(name: str, values: torch.Tensor, scheme: BlockFp8) -> tuple[torch.Tensor, torch.Tensor]:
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
    # The exponent goes up if the mantissa is above 1.5.
    rounded_up = (_peaks(name, groups, (2,)).view(torch.int32) + 0x3FFFFF) >> 23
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
