"""Hands a run from one framework to the next: reloom converts the checkpoint, and the framework takes its steps."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, field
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
    plan: course.Plan = field(default_factory=course.Plan)
    converting: dict = field(default_factory=dict)  # more options of the conversion


def unbroken(folder, stop, plan=None):
    """The losses of one process that is never interrupted."""
    plan = plan or course.Plan()
    if plan.lora_on:
        model = course.with_lora(plan.lora_on)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation="eager"
        ).train()
    optimizers = course.optimizers_for(course.planned(model, plan), plan)
    schedulers, losses = list(map(course.schedule, optimizers)), []
    for tokens in map(course.batch, range(stop)):
        model.zero_grad()
        (loss := course.loss_of(course.logits_of(model, tokens), tokens)).backward()
        for each in (*optimizers, *schedulers):
            each.step()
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
            layout = (
                "peft"
                if framework == "trainer" and stretch.plan.lora_on and stretch.has_state
                else LAYOUTS[framework]
            )
            options = {"config": config, "optimizer": stretch.has_state, "check": True} | stretch.converting
            reloom.convert(stretch.source, folder, layout, **options)
            order = {name: getattr(stretch, name) for name in ("has_state", "start", "stop", "save")}
            orders.append(order | {"load": folder, "plan": asdict(stretch.plan)} | stretch.options)
        (file := Path(scratch) / "stretches").write_text(json.dumps(orders, default=str))
        run_module(f"under_{framework}", file, ranks, beside="peft" if framework == "deepspeed" else None)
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
    frozen, remainders = options.pop("frozen", None), options.pop("remainders", False)
    report = reloom.convert(
        stretch.source,
        folder,
        "megatron",
        optimizer=stretch.has_state,
        pad_vocab_multiple=4,
        global_batch_size=course.BATCH,
        check=True,
        **{"config": config} | options | stretch.converting,
    )
    replicas = ranks // options.get("tp", 1) // options.get("pp", 1)
    flags = f"{MEGATRON_RUN} --micro-batch-size {course.BATCH // replicas} --load {folder} {own_flags}"
    flags += "" if stretch.has_state else f" {_afresh(stretch.plan)}"
    flags += " --muon-fp32-matmul-prec high" if stretch.plan.muon else ""
    flags += f" --save {stretch.save} --save-interval 1" if stretch.save else ""
    arguments = {"has_state": stretch.has_state, "start": stretch.start, "stop": stretch.stop}
    function = f"{__package__}.under_megatron:take"
    flags = [*report.load_flags, *flags.split()]
    arguments |= {"save": bool(stretch.save), "frozen": frozen, "remainders": remainders}
    beside = [ENVIRONMENTS / "resuming/apart/muon"]
    return megatron_calls(function, flags, world_size=ranks, beside=beside, **arguments)[-1]


def _afresh(plan):
    flags = MEGATRON_AFRESH + (f" --decoupled-lr {plan.embedding_lr}" if plan.embedding_lr else "")
    if plan.muon:
        flags += f""" --optimizer muon --muon-momentum {course.MUON["momentum"]} --muon-nesterov
            --muon-coefficient-type simple --muon-scale-mode shape_scaling
            --muon-extra-scale-factor {course.MUON["lr"] / course.ADAM["lr"]}"""
    return flags if plan.bf16 or not plan.muon else flags.replace("--use-distributed-optimizer", "")
