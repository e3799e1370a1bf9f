"""Converts a Llama of 2.2 GB to one .pdparams pickle and back: `python -m benchmarks.paddle`."""

import pickle
import shutil
from pathlib import Path

from benchmarks.measure import convert, copy, gigabytes, heading, row, scratch
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.tensor.dtypes import BFLOAT16, FLOAT32, DType

LLAMA = {  # TinyLlama's sizes
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}


def repickle(folder: Path, protocol: int) -> None:
    """So that what is read was written by pickle itself, as in `paddle.save`."""
    with open(folder / "model_state.pdparams", "r+b") as file:
        state = pickle.load(file)
        file.seek(0)
        pickle.dump(state, file, protocol)
        file.truncate()


def run(dtype: DType, layers: int, protocols: list[int]) -> None:
    config = LLAMA | {"num_hidden_layers": layers}
    with scratch() as folder:
        source, paddle = write_hf(folder / "source", config, hf_shapes(config, dtype)), folder / "paddle"
        costs = {"hf to paddle": convert(source, paddle, "--to", "paddle")}
        copying = copy(source)
        heading(f"Llama in {dtype.name}, {gigabytes(source):.1f} GB")
        shutil.rmtree(source)
        for protocol in protocols:
            repickle(paddle, protocol)
            cost = convert(paddle, folder / "hf", repeats=1 if protocol == 2 else None)
            costs[f"paddle to hf, protocol {protocol}"] = cost
        for name, cost in ({"`cp -r`": copying} | costs).items():
            row(name, cost, copying)


if __name__ == "__main__":
    run(BFLOAT16, 22, [4])
    run(FLOAT32, 10, [4, 2])
