import json
import shutil
from subprocess import CompletedProcess

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.files import editing_tensors, run_main

TEXT = "the weaver threads a loom and the loom weaves the threads into cloth été 織機 " * 3


def moved(source, folder, seed, by=0.05, dtype=None):
    """A copy of a saved model, as if it had been trained a little further."""
    generator = torch.Generator().manual_seed(seed)
    with editing_tensors(shutil.copytree(source, folder)) as tensors:
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                noise = by * torch.randn(tensor.shape, generator=generator)
                tensors[name] = (tensor + noise).to(dtype or tensor.dtype)
    return folder


def trained_tokenizer(folder, size, kind="bytes", specials=("<pad>", "<s>", "</s>"), text=TEXT, added=()):
    tokenizer = Tokenizer(models.WordPiece(unk_token=specials[0]) if kind == "pieces" else models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = {
        "bytes": (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()),
        "characters": (pre_tokenizers.Metaspace(), decoders.Metaspace()),
        "pieces": (pre_tokenizers.Whitespace(), decoders.WordPiece()),
    }[kind]
    trainer = trainers.WordPieceTrainer if kind == "pieces" else trainers.BpeTrainer
    tokenizer.train_from_iterator(
        [text], trainer(vocab_size=size, special_tokens=[*specials], show_progress=False)
    )
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    fast.add_tokens([*added])
    fast.save_pretrained(folder)
    return fast


def report_in(folder):
    return json.loads((folder / "reloom.json").read_text())


@pytest.fixture
def family(hf_folder, tmp_path):
    """Gives a recipe's model, and then so many fine-tunes of it."""

    def make(recipe, count, **how):
        base = hf_folder(recipe)
        return base, *(moved(base, tmp_path / f"tuned-{n}", n, **how) for n in range(count))

    return make


def run(*arguments):
    return CompletedProcess(arguments, *run_main(*arguments))
