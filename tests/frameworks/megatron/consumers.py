"""Runs ms-swift's and verl's own loading functions in Megatron's environment, on a model that Megatron-LM built."""

import __future__

import argparse
import ast
import contextlib
import logging
import sys
from pathlib import Path

from megatron.core.utils import unwrap_model

from .harness.forward import run_pipeline
from .harness.training import set_up

INSTALLED = Path(sys.prefix, "consumers")


def functions_of(file, **stand_ins):
    """A module's functions and what it imports from Megatron, without the package's many other dependencies."""
    names = dict(stand_ins)
    for node in ast.parse((INSTALLED / file).read_text()).body:
        is_wanted = isinstance(node, ast.Import | ast.ImportFrom) and "transformers" not in ast.unparse(node)
        if is_wanted or (isinstance(node, ast.FunctionDef) and not node.decorator_list):
            code = compile(ast.Module([node], []), file, "exec", __future__.annotations.compiler_flag)
            with contextlib.suppress(ImportError, KeyError):
                exec(code, names)
    return names


def by_ms_swift(folder, inputs):
    patcher = functions_of("swift/megatron/utils/patcher.py")
    swift = functions_of(
        "swift/megatron/utils/megatron_lm_utils.py",
        patch_merge_fn=patcher["patch_merge_fn"],
        unwrap_model=unwrap_model,
        check_json_format=lambda args: args,
        logger=logging.getLogger("swift"),
        mcore_017=True,
    )
    chunks, _, _ = set_up()
    options = dict.fromkeys(
        ("no_load_optim", "no_load_rng", "no_save_optim", "no_save_rng", "fp16", "bf16"), False
    )
    sizes = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 1}
    args = argparse.Namespace(mcore_model=str(folder), finetune=True, tuner_type="full", **options, **sizes)
    swift["load_mcore_checkpoint"](args, unwrap_model(chunks))
    return run_pipeline(unwrap_model(chunks), inputs)


def by_verl(folder, inputs):
    chunks, _, _ = set_up()
    sys.modules["verl.utils.megatron_utils"] = argparse.Namespace(unwrap_model=unwrap_model)
    functions_of("verl/utils/model.py")["load_mcore_dist_weights"](chunks, str(folder / "release"))
    return run_pipeline(unwrap_model(chunks), inputs)
