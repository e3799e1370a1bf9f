"""Converts a sharded MaxText save of 4 GB, beside tensorstore alone and MaxText's exporter.

Run it as `python -m benchmarks.maxtext`. The exporter needs `tests/frameworks/maxtext/install .venvs/maxtext`.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from benchmarks.measure import Cost, convert, measure, scratch
from reloom.containers.orbax import tree_file
from reloom.families import FAMILIES
from reloom.layouts.maxtext.names import parameters
from reloom.tensor.dtypes import BFLOAT16

HIDDEN = 2048
QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "hidden_size": HIDDEN, "intermediate_size": 6144}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
QWEN3 |= {"rms_norm_eps": 1e-6, "rope_theta": 1e6}
MAXTEXT = Path(__file__).resolve().parents[1] / ".venvs/maxtext"

# It reads one whole array at a time, on all cores, and writes its bytes as they are.
ALONE = """
import json, os, sys, tensorstore
items, out = sys.argv[1:]
os.mkdir(out)
keys = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{items}/"}).result()
with open(f"{out}/bytes", "wb") as file:
    for leaf in json.load(open(f"{items}/_METADATA"))["tree_metadata"].values():
        name = ".".join(key["key"] for key in leaf["key_metadata"])
        array = tensorstore.open({"driver": "zarr3"}, kvstore=keys / f"{name}/").result()
        file.write(array.read().result().view("u1").data)
"""
EXPORTER = """ip link set lo up && DECOUPLE_GCLOUD=TRUE JAX_PLATFORMS=cpu HF_HUB_OFFLINE=1 exec "$0/bin/python" \
    -m maxtext.checkpoint_conversion.to_huggingface "$0"/lib/python3.12/site-packages/maxtext/configs/base.yml \
    model_name=qwen3-0.6b override_model_config=true base_emb_dim=2048 base_mlp_dim=6144 \
    base_num_decoder_layers="$1" load_parameters_path="$2" \
    base_output_directory="$3" weight_dtype=bfloat16 hardware=cpu skip_jax_distributed_system=true \
    --override_model_architecture --hf_model_path="$4" """


def write_save(folder: Path, layers: int, shards: int) -> Path:
    """Each array is cut along the hidden size, as under FSDP, and stored as Orbax stores it."""
    config: dict[str, Any] = QWEN3 | {"num_hidden_layers": layers}
    (items := folder / "0/items").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    structure = FAMILIES["qwen3"].structure(config)
    keys = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{items}/"}).result()
    noise = np.random.default_rng(0).normal(0, 0.05, 30_000_001).astype(BFLOAT16)  # longer than zstd's window
    codecs = [
        {"name": "bytes", "configuration": {"endian": "little"}},
        {"name": "zstd", "configuration": {"level": 3}},
    ]
    shapes = {f"params.params.{p.name}": p.shape(structure, 1) for p in parameters(structure, "qwen3", True)}
    for name, shape in shapes.items():
        axis = len(shape) - 1 if name.endswith(("wo.kernel", "out.kernel", "embedding")) else 0
        chunk = [size // shards if n == axis and size == HIDDEN else size for n, size in enumerate(shape)]
        sharded = [{"name": "sharding_indexed", "configuration": {"chunk_shape": chunk, "codecs": codecs}}]
        grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
        spec = {"driver": "zarr3", "metadata": {"codecs": sharded, "chunk_grid": grid}}
        array = tensorstore.open(
            spec, kvstore=keys / f"{name}/", create=True, dtype=BFLOAT16, shape=shape
        ).result()
        values = np.resize(noise, chunk)
        for start in range(0, shape[axis], chunk[axis]):
            array[(slice(None),) * axis + (slice(start, start + chunk[axis]),)].write(values).result()
    [listed] = tree_file("", shapes).parts
    assert isinstance(listed, bytes)
    (items / "_METADATA").write_text(json.dumps(json.loads(listed) | {"use_ocdbt": True, "use_zarr3": True}))
    handlers = {"items": "orbax.checkpoint.experimental.v1._src.handlers.pytree_handler.PyTreeHandler"}
    (folder / "0/_CHECKPOINT_METADATA").write_text(json.dumps({"item_handlers": handlers}))
    return folder


def exported(save: Path, layers: int, out: Path) -> Cost:
    """It gets no network but loopback, since MaxText contacts cloud services by default."""
    from tokenizers import Tokenizer, models

    (words := save.with_name("tokenizer")).mkdir()
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(words / "tokenizer.json"))
    (words / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return measure(
        ["unshare", "-n", "sh", "-c", EXPORTER, MAXTEXT, layers, save / "0/items", out, words], out, 1
    )


def main() -> None:
    print("| Layers, in shards | Command | Seconds | x tensorstore alone | Peak MB |\n|---|---|---|---|---|")
    for layers, shards in ((34, 8), (17, 4)):
        with scratch() as folder:
            save, out = write_save(folder / "save", layers, shards), folder / "out"
            costs = {"tensorstore alone": measure([sys.executable, "-c", ALONE, save / "0/items", out], out)}
            costs["reloom"] = convert(save, out)
            if shards == 8 and MAXTEXT.exists():
                costs["MaxText's exporter"] = exported(save, layers, out)
            shutil.rmtree(out)
            for name, cost in costs.items():
                ratio = cost.seconds / costs["tensorstore alone"].seconds
                print(
                    f"| {layers} in {shards} | {name} | {cost.seconds:.2f} | {ratio:.2f} | {cost.megabytes:.0f} |"
                )


if __name__ == "__main__":
    main()
