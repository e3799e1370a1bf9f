"""LiBai runs to alter, and the outputs that LiBai gave for them."""

import shutil
from contextlib import contextmanager

import yaml

from reloom.containers.text import read_yaml
from reloom.storage.location import Location
from tests.files import GOLDEN, editing_json, editing_tensors, golden_error
from tests.models import build, loaded

TOLERANCE = 2e-5
CASES = sorted(case.name for case in GOLDEN.glob("libai-*"))


def run_of(case, folder):
    return shutil.copytree(GOLDEN / case / "checkpoint", folder / "run")


def error_from_libai(hf_folder, case, factor=1):
    return golden_error(loaded(hf_folder), GOLDEN / case, factor)


@contextmanager
def editing_run(run):
    content = read_yaml(Location.of(run / "config.yaml"))
    yield content
    (run / "config.yaml").write_text(yaml.safe_dump(content))


def saved_t5(folder, stem="T5", mlp="relu", scaled=True, own_head=False, **settings):
    """As transformers 4 saved it, where `tie_word_embeddings` says whether the logits are scaled."""
    model = build("t5", f"{stem}ForConditionalGeneration", feed_forward_proj=mlp, **settings)
    model.save_pretrained(folder)
    with editing_json(folder / "config.json") as config:
        config.pop("scale_decoder_outputs", None)
        config["tie_word_embeddings"] = scaled
    with editing_tensors(folder) as tensors:
        if own_head or not scaled:
            tensors["lm_head.weight"] = tensors["shared.weight"].roll(int(own_head), 0)
    return folder
