"""Imports the module that its argument names, then answers each JSON line on stdin with one on stdout."""

import functools
import gc
import importlib
import json
import os
import pkgutil
import sys
from pathlib import Path

import torch

from .ranks import run_ranks


def call(function, scratch):
    result = pkgutil.resolve_name(function)(**torch.load(scratch / "arguments.pt", weights_only=False))
    torch.save(result, scratch / f"result-{torch.distributed.get_rank()}.pt")


def answer(function, world_size, scratch):
    return run_ranks(functools.partial(call, function, Path(scratch)), world_size, Path(scratch))


def serve():
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        importlib.import_module(sys.argv[1])
        gc.freeze()  # or each rank's collector would touch, and so copy, every imported object
        for line in sys.stdin:
            sys.stdout.flush()
            print(json.dumps(answer(**json.loads(line))), file=answers, flush=True)


serve()
