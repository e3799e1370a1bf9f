"""Hands a run from one framework to the next: reloom converts the checkpoint, and the framework takes its steps."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import transformers

import reloom
from tests.frameworks.environments import ENVIRONMENTS
from tests.frameworks.megatron.judge import megatron_calls
from tests.frameworks.resuming import course

LAYOUTS = {"megatron": "megatron", "fsdp": "dcp", "deepspeed": "deepspeed-universal", "trainer": "hf"}

_ROOT = Path(__file__).parents[3]
# What Megatron's user gives beside the flags that reloom prints.
MEGATRON_RUN = f"""--train-iters {course.STEPS} --lr-decay-style linear --global-batch-size {course.BATCH}
    --seq-length {course.LENGTH} --vocab-size {course.VOCABULARY} --clip-grad 0 --rerun-mode disabled"""
MEGATRON_AFRESH = """--lr {lr} --adam-beta1 {betas[0]} --adam-beta2 {betas[1]} --adam-eps {eps}
    --weight-decay {weight_decay} --use-distributed-optimizer""".format(**course.ADAM)


@dataclass
class Stretch:
    source: Path
    start: int
    stop: int
    has_state: bool = True
    save: Path | None = None
    options: dict = field(default_factory=dict)  # Megatron's sharding and `flags`, or DeepSpeed's `stage`


def unbroken(folder, stop):
    """The losses of one process that is never interrupted."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager").train()
    scheduler = course.schedule(optimizer := course.adamw(model))
    losses = []
    for tokens in map(course.batch, range(stop)):
        optimizer.zero_grad()
        (loss := course.loss_of(model(tokens).logits, tokens)).backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def run(framework, ranks, config, stretches):
    """The losses of each stretch."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch) / str(number) for number in range(len(stretches))]
        if framework == "megatron":
            return [_in_megatron(ranks, config, *pair) for pair in zip(stretches, folders, strict=True)]
        orders = []
        for stretch, folder in zip(stretches, folders, strict=True):
            reloom.convert(
                stretch.source, folder, LAYOUTS[framework], config=config, optimizer=stretch.has_state
            )
            order = {name: getattr(stretch, name) for name in ("has_state", "start", "stop", "save")}
            orders.append(order | {"load": folder} | stretch.options)
        (file := Path(scratch) / "stretches").write_text(json.dumps(orders, default=str))
        run_module(f"under_{framework}", file, ranks)
        return json.loads(file.with_suffix(".losses").read_text())


def run_module(name, *arguments, beside=None):
    """`beside` names a folder of packages that go before the others."""
    is_deepspeed = name.startswith("under_deepspeed")
    python = ENVIRONMENTS / "deepspeed/bin/python" if is_deepspeed else sys.executable
    more = [ENVIRONMENTS / "resuming" / "apart" / beside] if beside else []
    more += [ENVIRONMENTS / "resuming"] * (not is_deepspeed)
    path = os.pathsep.join(map(str, [_ROOT, *more]))
    done = subprocess.run(
        [python, "-m", f"{__package__}.{name}", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert done.returncode == 0, f"{done.stdout[-1000:]}\n{done.stderr[-4000:]}"


def _in_megatron(ranks, config, stretch, folder):
    options = dict(stretch.options)
    own_flags = options.pop("flags", "")
    report = reloom.convert(
        stretch.source,
        folder,
        "megatron",
        config=config,
        optimizer=stretch.has_state,
        pad_vocab_multiple=4,
        global_batch_size=course.BATCH,
        **options,
    )
    replicas = ranks // options.get("tp", 1) // options.get("pp", 1)
    flags = f"{MEGATRON_RUN} --micro-batch-size {course.BATCH // replicas} --load {folder} {own_flags}"
    flags += "" if stretch.has_state else f" {MEGATRON_AFRESH}"
    flags += f" --save {stretch.save} --save-interval 1" if stretch.save else ""
    arguments = {"has_state": stretch.has_state, "start": stretch.start, "stop": stretch.stop}
    function = f"{__package__}.under_megatron:take"
    flags = [*report.load_flags, *flags.split()]
    return megatron_calls(function, flags, world_size=ranks, save=bool(stretch.save), **arguments)[-1]
