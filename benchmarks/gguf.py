"""Converts a Llama of 4 GB to GGUF, beside `cp -r` and `llama-quantize`: `python -m benchmarks.gguf`.

`tests/frameworks/llama_cpp/install .venvs/llama_cpp` installs the peer.
"""

import itertools
import json
import os
import shutil
import string
from pathlib import Path

from benchmarks.measure import convert, copy, gigabytes, heading, measure, row, scratch
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.containers.gguf import read_gguf
from reloom.layouts.gguf.tokenizer.splitting import SPLITTINGS, pre_tokenizer_for
from reloom.storage.location import Location
from reloom.tensor.checks import same_bits

LLAMA = {  # Llama 3.2 3B's, with 16 of its 28 layers
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}
QUANTISER = Path(__file__).parents[1] / ".venvs/llama_cpp/bin/llama-quantize"


def write_tokenizer(folder: Path) -> None:
    """It has about as many tokens and merges as Llama 3's, which cost both time and memory."""
    letters = string.ascii_letters[:50] + "\u0120"
    words = ("".join(word) for size in (1, 2, 3) for word in itertools.product(letters, repeat=size))
    vocabulary = {word: number for number, word in enumerate(itertools.islice(words, LLAMA["vocab_size"]))}
    merges = [[word[:cut], word[cut:]] for word in vocabulary for cut in range(1, len(word))]
    model = {"type": "BPE", "ignore_merges": True, "vocab": vocabulary, "merges": merges}
    splitting = next(each for each in SPLITTINGS if each.names.startswith("llama-bpe"))
    definition = {"model": model, "pre_tokenizer": pre_tokenizer_for(splitting), "post_processor": None}
    (folder / "tokenizer.json").write_text(json.dumps(definition, indent=2, ensure_ascii=False))


def main() -> None:
    with scratch() as folder:
        source = write_hf(folder / "source", LLAMA, hf_shapes(LLAMA))
        write_tokenizer(source)
        copying = copy(source)
        heading(f"Llama in bfloat16, {gigabytes(source):.1f} GB")
        row("`cp -r`", copying, copying)
        row("hf to hf, which is one file too", convert(source, folder / "hf"), copying)
        shutil.rmtree(folder / "hf")
        row("hf to gguf", convert(source, folder / "bf16", "--to", "gguf"), copying)
        ours = convert(source, folder / "q4", "--to", "gguf", "--quantize", "q4_k_m")
        row("hf to gguf, `--quantize q4_k_m`", ours, copying)
        shutil.rmtree(source)
        files = folder / "bf16/model.gguf", folder / "theirs.gguf"
        theirs = measure([QUANTISER, *files, "q4_k_m", len(os.sched_getaffinity(0))], repeats=1)
        row("`llama-quantize`, from that BF16 file", theirs, copying)
        found, wanted = (
            read_gguf(Location.of(file)).tensors for file in (folder / "q4/model.gguf", files[1])
        )
        assert all(same_bits(found[name].data, wanted[name].data) for name in wanted)
        print(f"\nThe same bytes, {theirs.seconds / ours.seconds:.1f} times as fast.")


if __name__ == "__main__":
    main()
