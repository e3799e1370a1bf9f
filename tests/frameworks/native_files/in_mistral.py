"""Mistral's own loader and model. It saves a random model or loads a folder, and keeps the logits.

xformers has attention only for a GPU, so torch's stands in for it, on one sequence and one image.
"""

# ruff: noqa: E402
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file


class WholeImage:
    from_seqlens = staticmethod(lambda lengths: None)


class Causal:
    from_seqlens = staticmethod(lambda lengths: Causal())

    def make_local_attention(self, window):
        return window


def attention(queries, keys, values, window):
    distances = torch.arange(queries.shape[1])[:, None] - torch.arange(keys.shape[1])
    mask = None if window is None else (distances >= 0) & (distances < window)
    heads = (each.transpose(1, 2) for each in (queries, keys, values))
    return torch.nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).contiguous()


sys.modules["xformers.ops.fmha"] = SimpleNamespace(memory_efficient_attention=attention)
sys.modules["xformers.ops.fmha.attn_bias"] = SimpleNamespace(
    AttentionBias=object,
    BlockDiagonalMask=WholeImage,
    BlockDiagonalCausalMask=Causal,
    BlockDiagonalCausalWithOffsetPaddedKeysMask=object,
)

from mistral_inference.args import TransformerArgs
from mistral_inference.cache import BufferCache
from mistral_inference.transformer import Transformer

torch.set_grad_enabled(False)
for job in json.loads(sys.argv[1]):
    folder, tokens = Path(job["folder"]), torch.tensor(job["tokens"])
    if job.get("saves"):
        state = Transformer(
            TransformerArgs.from_dict(json.loads((folder / "params.json").read_text()))
        ).state_dict()
        generator = torch.Generator().manual_seed(0)
        state = {
            name: torch.randn(t.shape, generator=generator) * 0.2 + (t.ndim == 1) for name, t in state.items()
        }
        (torch.save if job["saves"].endswith(".pth") else save_file)(state, folder / job["saves"])
    model = Transformer.from_folder(folder, device="cpu", dtype=torch.float32)
    args = model.args
    cache = BufferCache(args.n_layers, 1, len(tokens), args.n_kv_heads, args.head_dim, args.sliding_window)
    cache.reset()
    images = [torch.tensor(job["image"])] if job.get("image") else None
    torch.save(model.forward(tokens, [len(tokens)], cache, images), f"{folder}.logits")
