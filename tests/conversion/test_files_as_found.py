"""Checkpoints as users have them give what a clean folder gives, or a message that names the cause."""

import hashlib
import shutil

import pytest
import torch

import reloom
from tests.files import GOLDEN, assert_same_tensors, config_of, tensors_in

CASES = [
    "hf",
    "megatron-llama-dist-tp2-pp2",
    "megatron-llama-legacy-tp2",
    "deepspeed-kernel-squad",
    "deepspeed-torch-preln-pretraining",
    "deepspeed-zero3-gpt2",
    "tf-bert-pretraining",
    "libai-mt5",
    "libai-t5-named",
    "paddle-bert",
    "paddle-llama-fused-bf16",
]
TRACKERS = {"latest_checkpointed_iteration.txt", "latest", "checkpoint", "last_checkpoint"}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 269060552\n"


@pytest.fixture(params=CASES)
def run(request, hf_folder, tmp_path):
    """A copy, so any absolute path inside it is stale."""
    source = hf_folder("qwen2") if request.param == "hf" else GOLDEN / request.param / "checkpoint"
    return shutil.copytree(source, tmp_path / "run")


def files_in(run):
    return [file for file in sorted(run.rglob("*")) if file.is_file()]


def texts_in(run):
    return [file for file in files_in(run) if file.suffix in (".json", ".yaml") or file.name in TRACKERS]


def in_the_hub_cache(run):
    model = run.with_name("models--owner--name")
    for folder in ("blobs", "refs", "snapshots"):
        (model / folder).mkdir(parents=True)
    (model / "refs" / "main").write_text("c0ffee")
    for file in files_in(run.rename(model / "snapshots" / "c0ffee")):
        file.symlink_to(file.replace(model / "blobs" / hashlib.sha1(file.read_bytes()).hexdigest()))
    return model


def read_only(run):
    for entry in [run, *run.rglob("*")]:
        entry.chmod(0o555 if entry.is_dir() else 0o444)


def with_an_odd_name(run):
    return run.rename(run.with_name("my run [v2] 模型 é*%20"))


def saved_on_windows(run):
    for file in texts_in(run):
        file.write_text(file.read_text().rstrip() + "\n", encoding="utf-8-sig", newline="\r\n")


def with_stray_files(run):
    for file in files_in(run):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\x16\7" + bytes(78))
    for folder in [run, *filter(lambda entry: entry.is_dir(), run.glob("*"))]:
        (folder / ".ipynb_checkpoints").mkdir()
        for name in (".DS_Store", "README.md", "train.log", "training_args.bin", "config.json.bak"):
            (folder / name).write_text("stray")
    (run / "tf_model.h5").write_text(POINTER)


@pytest.mark.parametrize(
    "change", [in_the_hub_cache, read_only, with_an_odd_name, saved_on_windows, with_stray_files]
)
def test_it_converts_as_a_clean_folder_does(change, run, tmp_path):
    clean = reloom.convert(run, tmp_path / "clean")
    found = reloom.convert(change(run) or run, tmp_path / "out é")
    assert (found.source_layout, len(found.warnings)) == (clean.source_layout, len(clean.warnings))
    assert config_of(tmp_path / "out é") == config_of(tmp_path / "clean")
    assert_same_tensors(tensors_in(tmp_path / "out é"), tensors_in(tmp_path / "clean"))


@pytest.mark.parametrize("every_file", [False, True])
def test_a_git_lfs_pointer_is_named(every_file, run):
    weights = [file for file in files_in(run) if file not in texts_in(run) and file.suffix != ".meta"]
    for file in weights if every_file else [max(weights, key=lambda file: file.stat().st_size)]:
        file.write_text(POINTER)
    with pytest.raises(reloom.ReloomError, match="is a Git LFS pointer"):
        reloom.open(run)


def test_a_tokenizer_that_is_a_pointer_is_warned_of(hf_folder, tmp_path):
    (source := hf_folder("qwen2")).joinpath("tokenizer.json").write_text(POINTER)
    assert "tokenizer.json is only a Git LFS pointer" in reloom.convert(source, tmp_path / "out").warnings[0]


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("key", [None, "state_dict", "model", "module"])
def test_a_training_scripts_state_dict(key, prefix, hf_folder, tmp_path):
    source = hf_folder("qwen2")
    state = {prefix + name: tensor for name, tensor in tensors_in(source).items()}
    torch.save({key: state, "epoch": 3} if key else state, source / "last.pt")
    report = reloom.convert(source / "last.pt", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))
    assert list(report.dropped) == ["epoch"] * bool(key)


def test_safetensors_are_preferred_to_a_torch_file(hf_folder, tmp_path):
    source = hf_folder("qwen2")
    torch.save({name: -tensor for name, tensor in tensors_in(source).items()}, source / "pytorch_model.bin")
    reloom.convert(source, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))


@pytest.mark.parametrize(
    ("files", "entry", "cause"),
    [
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "", "is a PEFT adapter"),
        ({"adapter_config.json": "{}", "adapter_model.bin": ""}, "adapter_model.bin", "is a PEFT adapter"),
        ({"adapter_config.json": "{}", "model.safetensors": ""}, "", "is a PEFT adapter"),
        ({"llama.Q4_K_M.gguf": "GGUF\3\0\0\0"}, "", "is cut short"),
        ({"llama.Q4_K_M.gguf": POINTER}, "", "is a Git LFS pointer"),
        ({"config.json": "{}", "tokenizer.json": "{}"}, "", "has a config but no weights"),
        ({"config.json": "{}"}, "config.json", "has a config but no weights"),
        ({"model.safetensors": POINTER}, "model.safetensors", "is a Git LFS pointer"),
        ({"last.pt": POINTER}, "last.pt", "is a Git LFS pointer"),
        ({"notes.txt": ""}, "", r"It holds: notes\.txt"),
        ({}, "typo", "does not exist"),
    ],
)
def test_what_is_no_checkpoint_is_named(files, entry, cause, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.open(tmp_path / entry)
