"""The whole sweep: python -m tests.sweep saves|blueprints [--seed N] [--cases N] [MODEL_TYPE...]."""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from reloom.families.catalogue.entries import index
from tests.sweep import blueprints, saves
from tests.sweep.tiny import TEXT_TYPES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=["saves", "blueprints"])
parser.add_argument("types", nargs="*")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--cases", type=int, default=3, help="for each model type")
given = parser.parse_intermixed_args()

warnings.simplefilter("ignore")
torch.set_num_threads(1)
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
counts, unbuilt, faults = Counter(), [], 0
for model_type in given.types or (TEXT_TYPES if given.part == "saves" else index()["types"]):
    with tempfile.TemporaryDirectory() as folder:
        place = [Path(folder)] if given.part == "saves" else []
        check = saves.check if place else blueprints.check
        try:
            for fault in check(model_type, given.seed, given.cases, *place, counts):
                print(fault, flush=True)
                faults += 1
            counts["model types"] += 1
        except saves.NotBuilt:
            unbuilt.append(model_type)
print(*(f"{count:7,} {what}" for what, count in counts.most_common()), sep="\n")
print(f"{len(unbuilt)} types were not built:", *unbuilt)
sys.exit(bool(faults))
