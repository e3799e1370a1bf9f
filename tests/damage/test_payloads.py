"""Nothing in a checkpoint is run, and its text stays text. A payload only creates a file in the test's folder."""

import io
import json
import pickle
import pickletools
import shutil
import subprocess

import pytest
import torch
import yaml
from safetensors.torch import save_file

import reloom
from reloom.containers.dcp import read_dcp
from reloom.storage.location import Location
from tests.damage import specimens
from tests.damage.bounds import survives
from tests.damage.surfaces import members_of, opcodes, zipped
from tests.files import editing_json, editing_tensors


def payload(marker):
    """Opcodes that make the call and discard its result, so that the pickle around them means the same."""
    return b"cposix\nmknod\n" + opcodes((str(marker),)) + pickle.REDUCE + pickle.POP


def test_the_payload_fires_under_pickle(tmp_path):
    pickle.loads(payload(tmp_path / "marker") + b"N.")
    assert (tmp_path / "marker").exists()


def armed(content, marker):
    """With the payload in each of the pickles that `content` starts with."""
    stream, result = io.BytesIO(content), b""
    while content[(start := stream.tell()) : start + 1] == pickle.PROTO:
        list(pickletools.genops(stream))
        result += content[start : stream.tell() - 1] + payload(marker) + pickle.STOP
    return result + content[start:]


@pytest.mark.parametrize("name", [*specimens.CONTAINERS, *specimens.LAYOUTS])
def test_a_payload_in_any_pickle_is_passed_over(name, specimen, tmp_path):
    for surface in specimen(name).surfaces:
        if surface.kind == "pickle":
            with surface.holding(armed(surface.content, tmp_path / "marker")):
                assert survives(specimen(name).read)
    assert not (tmp_path / "marker").exists()


def test_a_payload_in_the_chunks_and_objects_of_a_distributed_checkpoint(specimen, tmp_path):
    folder = shutil.copytree(specimen("megatron-llama-dist-v019").folder / "iter_0000010", tmp_path / "run")
    found = read_dcp(Location.of(folder), skip=lambda key: False)
    metadata = (folder / ".metadata").read_bytes()
    places = pickle.loads(metadata)
    with open(folder / "armed.distcp", "wb") as file:
        for place in places.storage_data.values():
            members = members_of((folder / place.relative_path).read_bytes()[place.offset :][: place.length])
            content = zipped(
                {n: armed(c, tmp_path / "marker") if n.endswith(".pkl") else c for n, c in members.items()}
            )
            place.relative_path, place.offset, place.length = "armed.distcp", file.tell(), file.write(content)
    (folder / ".metadata").write_bytes(pickle.dumps(places))
    assert "common_state/shard_0_1" in found.objects
    reloom.convert(folder, tmp_path / "out", check=True)
    assert not (tmp_path / "marker").exists()


class Call:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), "w")


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_payload_as_a_weight_is_refused_and_as_training_state_is_dropped(as_zip, specimen, tmp_path):
    folder = shutil.copytree(specimen("hf-gpt2").folder, tmp_path / "hf")
    with editing_tensors(folder) as tensors:
        call = Call(tmp_path / "marker")
    (folder / "model.safetensors").unlink()

    def save(content):
        torch.save(content, folder / "pytorch_model.bin", _use_new_zipfile_serialization=as_zip)

    save(tensors | {"w": call})
    with pytest.raises(reloom.ReloomError, match=r"w is not a plain tensor but .*open"):
        reloom.open(folder)
    save({"model": tensors | {"x._extra_state": call}, "optimizer": call})
    (folder / "training_args.bin").write_bytes(pickle.dumps(call))
    assert "optimizer" in reloom.convert(folder, tmp_path / "out", check=True).dropped
    reloom.load(folder)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("name", ["libai-t5", "megatron-bridge"])
def test_a_payload_in_yaml(name, specimen, tmp_path):
    (surface,) = (s for s in specimen(name).surfaces if s.file.suffix == ".yaml")
    text = f"\nextra: !!python/object/apply:os.mknod [{tmp_path / 'marker'}]\n"
    with surface.holding(surface.content + text.encode()):
        specimen(name).read()
    assert not (tmp_path / "marker").exists()
    yaml.unsafe_load(text)
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize("model_type", ["gpt2", "own"])
def test_python_files_are_copied_and_never_run(model_type, specimen, run, tmp_path):
    folder = shutil.copytree(specimen("hf-gpt2").folder, tmp_path / "hf")
    code = f"open({str(tmp_path / 'marker')!r}, 'w')"
    (folder / "custom_generate").mkdir()
    for name in ("modeling_own", "configuration_own", "__init__", "zero_to_fp32", "custom_generate/generate"):
        (folder / f"{name}.py").write_text(code)
    with editing_json(folder / "config.json") as config:
        config["model_type"] = model_type
        config["auto_map"] = {"AutoConfig": "configuration_own.C", "AutoModelForCausalLM": "modeling_own.M"}
    assert run("inspect", folder)[0] == run("convert", folder, tmp_path / "out", "--check")[0] == 0
    assert run("diff", folder, tmp_path / "out")[0] == 0
    assert run("verify", folder, tmp_path / "out")[0] == (0 if model_type == "gpt2" else 2)
    assert run("convert", folder, tmp_path / "other", "--config", folder / "configuration_own.py")[0] == 2
    assert (tmp_path / "out/modeling_own.py").read_text() == code
    assert not (tmp_path / "marker").exists()


NAME = "[bold]x[/bold][/y]{0}%s\x1b[2J\x07\r\x9b\u202e\nForged line"


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("inspect a --tensors", 0),
        ("inspect a --json", 0),
        ("inspect known", 0),
        ("convert known out", 2),
        ("inspect known --drop [[]*", 0),
        ("inspect damaged", 2),
        ("convert a out --json", 0),
        ("convert a out --to megatron", 2),
        ("convert known out --drop [[]*", 0),
        ("convert b out --dtype fp16", 2),
        ("diff a b", 1),
        ("diff a b --json", 1),
        ("diff a b --drop b:[[]*", 1),
        ("verify known known", 2),
        ("verify known known --drop [[]*", 0),
    ],
)
def test_names_print_as_text(line, code, specimen, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with editing_tensors(shutil.copytree(specimen("hf-gpt2").folder, tmp_path / "known")) as tensors:
        tensors[NAME] = torch.ones(2)
    for folder, value in (("a", 1.0), ("b", 1e30), ("damaged", 0.0)):
        (tmp_path / folder).mkdir()
        save_file(
            {NAME: torch.tensor([value]), "w": torch.ones(1)}, file := tmp_path / folder / "model.safetensors"
        )
        (tmp_path / folder / "config.json").write_text(json.dumps({"model_type": NAME, NAME: value}))
    file.write_bytes(file.read_bytes().replace(b"F32", b"F64"))
    exited, printed = run(*line.split())
    assert exited == code, printed
    assert "[bold]x[/bold][/y]{0}%s" in printed
    assert all(line.isprintable() and not line.startswith("Forged") for line in printed.split("\n"))


def test_megatrons_flags_can_be_pasted_in_a_shell(specimen, run, tmp_path):
    out = tmp_path / "it's $(touch marker); `touch marker` *"
    _, printed = run("convert", specimen("hf-moe").folder, out, "--to", "megatron")
    load, flags = printed.partition("Load it with ")[2].split(" and:\n")
    wanted = ["--load", str(out), *json.loads((out / "reloom.json").read_text())["load_flags"]]
    assert any(flag.startswith("[") for flag in wanted)
    for digit in "01":  # which an unquoted [0,1,1] would match
        (tmp_path / digit).touch()
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {load} {flags}"], cwd=tmp_path, text=True)
    assert words.splitlines() == wanted
    assert not (tmp_path / "marker").exists()
