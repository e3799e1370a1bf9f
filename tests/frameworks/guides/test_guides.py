"""Runs each guide as a reader would: `sh` and `python` blocks must succeed, and a `console` block print what it shows.

A `text` block is a command of the reader's own framework, for which the test has a stand-in.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

import reloom
from tests.files import GOLDEN, tensors_in
from tests.frameworks.llama_cpp.judge import HOME as LLAMA_CPP
from tests.frameworks.megatron.judge import megatron_calls
from tests.models import loaded

ROOT = Path(__file__).parents[3]
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = "--optimizer sgd --lr 0.01 --train-iters 3 --rerun-mode disabled"
_ELLIPSIS = re.compile(r"^\.\.\.\n|\.\.\.", re.MULTILINE)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def follow(page, folder, stand_in=None, kinds=("sh", "console", "text", "python")):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": folder, "env": env, "text": True, "stdout": subprocess.PIPE}
    program = ""
    for kind, code in blocks(page):
        if kind not in kinds:
            continue
        if kind == "sh":
            subprocess.run(["bash", "-ec", code], check=True, **options)
        elif kind == "console":
            command, shown = code.removeprefix("$ ").split("\n", 1)
            printed = subprocess.run(["bash", "-c", command], **options)
            assert printed.returncode in (0, 1)
            assert re.fullmatch(
                ".*".join(map(re.escape, _ELLIPSIS.split(shown))), printed.stdout, re.DOTALL
            ), printed.stdout
        elif kind == "text":
            stand_in()
        else:
            program += code
    return program and subprocess.run([sys.executable, "-c", program], check=True, **options).stdout


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # each guide leaves a gigabyte or two


def test_every_guide_is_followed():
    source = Path(__file__).read_text()
    assert [page.name for page in (ROOT / "docs/guides").iterdir() if f'/{page.name}"' not in source] == []


def test_the_readme(folder):
    follow("README.md", folder, kinds=["console"])
    assert (folder / "smol/reloom.json").is_file()


def test_fine_tuning_and_serving(folder):
    def pretrain():
        flags = [flag for flag in shlex.split((folder / "model-flags").read_text()) if flag != "--bf16"]
        flags += shlex.split(f"{TRAINING} --save-interval 1 --no-save-optim")
        flags += ["--load", str(folder / "start"), "--save", str(folder / "run")]
        megatron_calls(f"{__package__}.on_ranks:train", flags, steps=2)

    assert "Paris" in follow("docs/guides/fine-tune-in-megatron.md", folder, pretrain)
    follow("docs/guides/serve-a-run.md", folder)
    assert reloom.diff(folder / "tuned", folder / "exports/iter_0000002").equal
    assert not reloom.diff(folder / "tuned", folder / "exports/iter_0000001").equal


def test_resuming(folder):
    shutil.copytree(GOLDEN / "state-zero3-qwen3-tied-w3/checkpoint", folder / "deepspeed-run")
    follow("docs/guides/resume-elsewhere.md", folder)


def test_releasing_an_adapter(folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(loaded(BASE), config).save_pretrained(folder / "my-lora")
    follow("docs/guides/release-an-adapter.md", folder)
    assert (folder / "merged/tokenizer.json").is_file()
    assert not reloom.diff(BASE, folder / "merged").equal


def test_running_in_llama_cpp(folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{LLAMA_CPP / 'bin'}")
    torch.manual_seed(0)
    model = peft.get_peft_model(loaded(BASE), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    for name, tensor in model.state_dict().items():
        if "lora_B" in name:
            tensor.normal_(std=0.01)
    model.save_pretrained(folder / "my-lora")
    follow("docs/guides/run-in-llama-cpp.md", folder)


def test_averaging(folder):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(BASE), loaded(BASE)
    for (
        name,
        parameter,
    ) in model.named_parameters():  # It spares most of the time, and of the optimizer's memory.
        parameter.requires_grad = name.startswith(("model.layers.28", "model.layers.29"))
    licence = (ROOT / "LICENSE").read_text()
    (folder / "held-out.txt").write_text(" ".join(licence.split()[-600:-450]))
    ids = tokenizer(" ".join(licence.split()))["input_ids"]
    rows = [dict.fromkeys(("input_ids", "labels"), ids[n : n + 64]) for n in range(0, 256, 64)]
    settings = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "max_steps": 4, "save_steps": 1}
    settings |= {
        "per_device_train_batch_size": 1,
        "save_only_model": True,
        "report_to": "none",
        "use_cpu": True,
    }
    arguments = transformers.TrainingArguments(folder / "run", **settings)
    transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    follow("docs/guides/average-a-run.md", folder, kinds=["sh", "console"])
    text = (folder / "held-out.txt").read_text()
    last, average = reloom.verify(
        folder / "run/checkpoint-4", folder / "average", text=text
    ).predictions.losses
    print(f"The last save's loss is {last:.3f}, and the average's {average:.3f}.")
    assert average < last


def test_preparing_the_next_stage(folder):
    follow("docs/guides/prepare-the-next-stage.md", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "next")
    assert tokenizer.encode("<think>Paris in 1889") == [
        49152,
        *transformers.AutoTokenizer.from_pretrained(BASE).encode("Paris in 1889"),
    ]
    assert reloom.open(folder / "deeper").architecture.layers == 40


def test_handing_over(folder):
    [(_, code), _] = blocks("docs/guides/hand-over-in-rl.md")  # tests/frameworks/engines runs the second.
    flags = reloom.convert(BASE, folder / "unused", "megatron", tp=3, dtype="fp32", dry_run=True).load_flags
    local = snapshot_download(
        BASE, allow_patterns=["*.json", "model.safetensors"]
    )  # Megatron's ranks are offline
    function = f"{__package__}.on_ranks:in_a_loop"
    norms = megatron_calls(function, flags + TRAINING.split(), code=code.replace(BASE, local), folder=folder)
    assert all(torch.equal(norm, tensors_in(folder / "final")["model.norm.weight"]) for norm in norms)


def test_finding_a_difference(folder):
    reloom.convert(BASE, folder / "original")
    tensors = tensors_in(shutil.copytree(folder / "original", folder / "suspect"))
    gate, up = (f"model.layers.2.mlp.{name}_proj.weight" for name in ("gate", "up"))
    swapped = {name: t.clone() for name, t in (tensors | {gate: tensors[up], up: tensors[gate]}).items()}
    save_file(swapped, folder / "suspect/model.safetensors")
    follow("docs/guides/why-checkpoints-differ.md", folder)


def test_embedding(folder):
    printed = follow("docs/guides/embedding-service.md", folder).splitlines()
    assert float(printed[0]) < 1e-5
    assert "1 answer from 12 requests" in printed
    assert min(map(float, re.findall(r"\d\.\d+", printed[-1]))) > 0.99
