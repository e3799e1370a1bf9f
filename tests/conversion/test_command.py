import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest

import reloom
from reloom.layouts.registry import LAYOUTS
from tests.files import GOLDEN, command, config_of, run_main

RUN = GOLDEN / "megatron-llama-dist-optimizer" / "checkpoint"


def test_convert_sums_up_in_a_few_lines(tmp_path):
    done = command("convert", RUN, tmp_path / "my run", "--to", "megatron-legacy", "--tp", 2)
    assert done.returncode == 0 and len(done.stdout.splitlines()) < 10
    for words in (
        "tp 2, names transformer_engine",
        "bit for bit",
        "optimizer",
        "--tensor-model-parallel-size 2",
    ):
        assert words in done.stdout
    assert f"--load '{tmp_path / 'my run'}'" in done.stdout


def test_json_is_the_stored_report(tmp_path):
    done = command("convert", RUN, tmp_path / "out", "--json", "--set", "rope_theta=5e5")
    stored = json.loads((tmp_path / "out" / "reloom.json").read_text())
    assert json.loads(done.stdout) == stored | {"source": str(RUN)} and stored["source"] == "checkpoint"
    assert config_of(tmp_path / "out")["rope_theta"] == 500_000


@pytest.mark.parametrize(("flags", "cause"), [(["--tp", 3], "--tp 3"), (["--set", "x"], "KEY=VALUE")])
def test_a_refusal_is_plain_and_exits_with_2(flags, cause, tmp_path):
    done = command("convert", RUN, tmp_path / "out", "--to", "megatron", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_inspect():
    found = json.loads(command("inspect", RUN, "--json").stdout)
    assert (found["layout"], found["model_type"]) == ("megatron", "llama")
    assert "optimizer" in found["not_weights"]
    shown = command("inspect", RUN, "--tensors").stdout
    assert all(role in shown for role in found["tensors"])


def test_layouts_come_from_the_registry():
    assert json.loads(command("layouts", "--json").stdout).keys() == LAYOUTS.keys()
    assert "megatron-legacy (read and write)" in command("layouts").stdout


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy"}),
        (["convert", RUN, "out"], {"torch", "transformers", "fsspec", "huggingface_hub"}),
    ],
)
def test_heavy_modules_are_not_imported(arguments, unwanted, tmp_path):
    call = [sys.executable, "-X", "importtime", "-m", "reloom", *arguments]
    done = subprocess.run(call, capture_output=True, text=True, check=True, cwd=tmp_path)
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & unwanted


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ([RUN, "out", "--tp", 2], "usage"),
        ([RUN, "out", "--tp", "two"], "usage"),
        (["/nowhere", "out"], "not_found"),
        ([RUN, "."], "exists"),
        ([RUN, "x" * 300], "storage"),
    ],
)
def test_a_refusal_in_json(arguments, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed, errors = run_main("convert", *arguments, "--json")
    assert (status, json.loads(printed)["code"]) == (2, code) and "Traceback" not in errors


def test_exit_code_1_means_different_alone(monkeypatch):
    call, (reader, writer) = [sys.executable, "-m", "reloom"], os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        for arguments in (["--help"], ["layouts"]):
            for stdout, status in ((closed, 141), (full, 2)):
                done = subprocess.run([*call, *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True)
                assert done.returncode == status and "Traceback" not in done.stderr
    monkeypatch.setattr("reloom.compare.inspection.inspect", lambda *_: 1 / 0)
    assert run_main("inspect", RUN)[0] == 3


@pytest.mark.parametrize("name", ["it's $HOME `x`", "tab\tand\nline\x1b", "caf\udce9", "模型\u00a0!"])
def test_a_printed_path_can_be_pasted(name, tmp_path):
    printed = run_main("convert", RUN, tmp_path / name, "--to", "megatron")[1]
    word = printed.partition("--load ")[2].partition(" and:\n")[0]
    assert subprocess.run(["bash", "-c", f"test -f {word}/reloom.json"]).returncode == 0


def test_the_version():
    assert run_main("--version")[:2] == (0, f"reloom {version('reloom')}\n")


def test_flags_and_keywords_come_from_the_layouts(tmp_path):
    shown = run_main("convert", "--help")[1]
    assert all(option.flag in shown for layout in LAYOUTS.values() for option in layout.options)
    assert reloom.convert(RUN, tmp_path / "out", tp=None, grouped_gemm=False, dry_run=True).layout == "hf"
    with pytest.raises(TypeError, match="tpp"):
        reloom.convert(RUN, tmp_path / "out", tpp=2)


def test_each_meaning_of_a_flag_names_its_own_layouts():
    shown = " ".join(run_main("convert", "--help")[1].split())
    assert "vllm or sglang. For --to peft. " in shown
    assert "llama2 or mistral. For --to consolidated. " in shown


@pytest.mark.parametrize("name", ["convert", "merge", "edit", "extract"])
def test_the_help_is_grouped_and_its_examples_are_commands(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()  # So no name is taken for one on the Hub.
    (tmp_path / "HuggingFaceTB").mkdir()
    text = run_main(name, "--help")[1]
    assert (
        text.index("Reading the source:")
        < text.index("  --config")
        < text.index("The output:")
        < text.index("--tp")
    )
    examples = [line.split()[1:] for line in text.partition("Examples:\n")[2].splitlines()]
    assert examples
    for words in examples:
        status, printed, _ = run_main(*(word for word in words if word != "--watch"), "--json")
        assert (status, json.loads(printed)["code"]) == (2, "not_found")


def test_an_install_without_a_compiler_says_so_when_values_change(tmp_path, monkeypatch):
    def warnings(name, *flags):
        status, _, errors = run_main("convert", RUN, tmp_path / name, *flags)
        assert status == 0
        return errors.count("without its compiled code")

    monkeypatch.setattr("reloom.native.build.FAILURE", tmp_path / "failure.txt")
    assert warnings("built", "--dtype", "fp64") == 0
    (tmp_path / "failure.txt").write_text("no C compiler was found")
    assert warnings("cast", "--dtype", "fp64") == 1
    assert warnings("exports", "--dtype", "fp64", "--iterations", "all") == 1
    assert warnings("copied") == warnings("planned", "--dtype", "fp64", "--dry-run") == 0
    assert "compiled code" not in (tmp_path / "cast" / "reloom.json").read_text()
