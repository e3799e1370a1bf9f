"""Runs the real mergekit on a JSON mapping of output folders to its configs."""

import json
import sys

from mergekit.config import MergeConfiguration
from mergekit.merge import run_merge
from mergekit.options import MergeOptions

for folder, config in json.loads(sys.argv[1]).items():
    options = MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True, random_seed=0)
    run_merge(MergeConfiguration.model_validate(config), folder, options)
