"""With the projector's file, llama.cpp continues a prompt that holds an image as transformers does."""

import numpy as np
import pytest
import torch

import reloom
from tests.files import editing_tensors
from tests.frameworks.llama_cpp.judge import ask, error
from tests.gguf.cases import MARKERS, SIDE, TOWERS, saved_tower

PIXELS = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3))
BEFORE, AFTER = "Of the Work", "and then"


@torch.no_grad()
def wanted_logits(model, tokenizer, colours):
    image = (
        torch.tensor((PIXELS / 255 - colours["image_mean"]) / colours["image_std"]).float().permute(2, 0, 1)
    )
    is_gemma, patch = model.config.model_type == "gemma3", model.config.vision_config.patch_size
    start, filler, end = MARKERS[3:] if is_gemma else MARKERS[:3]
    count = 4 if is_gemma else (SIDE // patch // 2) ** 2
    ids = torch.tensor([tokenizer.encode(BEFORE + start + filler * count + end + AFTER)])
    is_image = (ids == tokenizer.convert_tokens_to_ids(filler)).long()
    if is_gemma:
        return model(ids, pixel_values=image[None], token_type_ids=is_image).logits[:, -1]
    # Each patch has two frames, and the four patches that are merged are neighbours.
    side = SIDE // patch
    patches = image.reshape(3, 1, side // 2, 2, patch, side // 2, 2, patch).expand(-1, 2, *[-1] * 6)
    patches, grid = (
        patches.permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(side**2, -1),
        torch.tensor([[1, side, side]]),
    )
    return model(ids, pixel_values=patches, image_grid_thw=grid, mm_token_type_ids=is_image).logits[:, -1]


@pytest.mark.parametrize("case", TOWERS)
def test_a_vision_model_computes_the_same(case, tmp_path):
    wanted = wanted_logits(*saved_tower(tmp_path / "in", case))

    def error_of(out):
        reloom.convert(tmp_path / "in", out, "gguf", check=True)
        prompt = {"before": BEFORE, "after": AFTER, "side": SIDE, "pixels": PIXELS.ravel().tolist()}
        return error(ask("after_image", out / "model.gguf", projector=out / "mmproj.gguf", **prompt), wanted)

    assert error_of(tmp_path / "out") < 1e-2
    with editing_tensors(tmp_path / "in") as tensors:
        name = next(name for name in tensors if "patch_embed" in name and name.endswith("weight"))
        tensors[name] = tensors[name].flip(-1)
    assert error_of(tmp_path / "wrong") > 0.03
