"""Writing and reading models. tests/frameworks/llama_cpp holds the same cases to llama.cpp itself."""

import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import reloom
from reloom.containers.gguf import gguf_parts, read_gguf
from reloom.layouts.gguf import GGUF
from reloom.layouts.gguf.tables import ARCHITECTURES
from reloom.layouts.options import Options
from reloom.model.remarks import Remarks
from reloom.publish.jobs import plan_jobs
from reloom.quant.ggml import F32, encode
from reloom.storage.location import Location
from reloom.tensor.lazy import concat
from reloom.tensor.output import OutputFile
from tests.damage.bounds import survives
from tests.files import editing_tensors, write_files
from tests.gguf import vocabularies
from tests.gguf.cases import saved_adapter, saved_case, saved_tower, with_tokenizer
from tests.models import YARN, first_output, loaded
from tests.proving.cases import checkpoint, run

EVERYDAY = "llama3 granite phi3-longrope qwen3_5_moe_text gemma4_text deepseek_v3 nemotron_h-latent gpt_oss t5-untied"


def rewrite(file, content):
    file.unlink(missing_ok=True)
    write_files(file.parent, [OutputFile(file.name, gguf_parts(content))])


def test_the_layout_lists_only_families_that_have_an_architecture():
    assert set(GGUF.families) <= {name for each in ARCHITECTURES.values() for name in each.families}


@pytest.mark.parametrize("case", EVERYDAY.split())
def test_a_model_comes_back_whole(case, tmp_path):
    model = saved_case(tmp_path / "in", case)
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf")
    assert reloom.diff(tmp_path / "in", tmp_path / "out/model.gguf").equal
    reloom.convert(tmp_path / "out", tmp_path / "back")
    assert (first_output(loaded(tmp_path / "back")) - first_output(model)).abs().max() < 1e-4


def test_a_vision_model_comes_back_whole_or_as_its_text(tmp_path):
    saved_tower(tmp_path / "in", "qwen3_vl_moe")
    report = reloom.convert(tmp_path / "in", tmp_path / "out", "gguf")
    assert list(report.files) == ["model.gguf", "mmproj.gguf"]
    assert reloom.diff(tmp_path / "in", tmp_path / "out").equal
    assert reloom.open(tmp_path / "out/model.gguf").config["model_type"] == "qwen3_moe"


@pytest.mark.parametrize(
    ("case", "settings", "named"),
    [
        ("mistral", {"sliding_window": 5}, "window"),
        ("llama-tied", {"hidden_act": "gelu"}, "activation"),
        ("smollm3", {"no_rope_layer_interval": 3}, "rotated"),
        ("qwen3_moe", {"norm_topk_prob": False}, "router_normalised"),
        ("gemma3_text", {"layer_types": ["full_attention", *["sliding_attention"] * 5]}, "window"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "router_group_score_experts"),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 8}}, "rope_scaling"),
    ],
)
def test_a_setting_that_llama_cpp_would_ignore_is_a_difference(case, settings, named, tmp_path):
    saved_case(tmp_path / "in", case, **settings)
    with pytest.raises(reloom.ReloomError, match=f"\n  {named} is") as refusal:
        reloom.convert(tmp_path / "in", tmp_path / "out", "gguf")
    assert refusal.value.accept == ["gguf-setting"]
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf", accept=["gguf-setting"])
    assert named in [each.name for each in reloom.diff(tmp_path / "in", tmp_path / "out").settings]


def test_what_llama_cpp_would_not_load_is_refused(hf_folder, tmp_path):
    for recipe, message in (
        ("qwen3_moe", "cannot hold this model:.*feed is"),
        ("gpt_neox", "None of llama.cpp's"),
        ("gemma", "As the nearest, llama:.*activation is"),
        ("gemma4", "--text-only"),
    ):
        with pytest.raises(reloom.ReloomError, match=f"(?s){message}"):
            reloom.convert(hf_folder(recipe), tmp_path / "out", "gguf", accept=["gguf-setting"])


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    tokenizer = vocabularies.byte_level(vocabularies.split_by(vocabularies.LLAMA3))
    with_tokenizer(folder / "in", tokenizer, hidden_size=256, intermediate_size=32, num_hidden_layers=1)
    with editing_tensors(folder / "in") as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    reloom.convert(folder / "in", folder / "out", "gguf", quantize="Q4_K_M")
    return folder


def test_diff_tells_a_quantised_model_from_a_close_one(quantised, tmp_path, capsys):
    code, printed, _ = run(capsys, "diff", quantised / "in", quantised / "out/model.gguf")
    assert (code, printed.splitlines()[-1]) == (1, "One is exactly the other, quantised.")
    assert "tokenizer.json  the same tokens" in re.sub("   +", "  ", printed)
    reloom.convert(quantised / "in", tmp_path / "tuned")
    with editing_tensors(tmp_path / "tuned") as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"] *= 1.01
        tensors["model.layers.0.mlp.up_proj.weight"] *= 1.5
    causes = {
        each.name: each.cause and each.cause.kind
        for each in reloom.diff(tmp_path / "tuned", quantised / "out").tensors
    }
    assert causes.pop("layers.0.attention.query.weight") == "perhaps quantised"
    assert causes.pop("layers.0.mlp.up.weight") is None
    assert set(causes.values()) <= {"quantised", "rounded"}


def test_any_cut_into_jobs_gives_the_same_file(quantised):
    options = Options(quantize="q4_k_m")
    files = GGUF.write(reloom.open(quantised / "in"), options, Remarks()).files
    jobs = plan_jobs(files, job_bytes=3001)
    assert (
        b"".join(bytes(block) for job in jobs for block in job.blocks({}))
        == (quantised / "out/model.gguf").read_bytes()
    )


def test_a_source_that_changes_while_the_one_file_is_written_is_refused(quantised, tmp_path):
    source = shutil.copytree(quantised / "in", tmp_path / "in")
    touched = []

    def progress(step, done, total):
        if step == "Writing" and done > total // 2:
            touched.append(os.utime(source / "model.safetensors", (1, 1)))

    with pytest.raises(reloom.ReloomError, match="changed"):
        reloom.convert(source, tmp_path / "out", "gguf", progress=progress)
    assert touched and not (tmp_path / "out").exists()


def test_it_needs_no_torch_and_other_layouts_do_not_load_it(quantised, tmp_path):
    code = f"""if True:
        import sys, reloom
        reloom.convert({str(quantised / "in")!r}, {str(tmp_path / "hf")!r})
        assert not {{"gguf", "reloom.containers.gguf", "reloom.layouts.gguf.tables"}} & sys.modules.keys()
        reloom.convert({str(tmp_path / "hf")!r}, {str(tmp_path / "out")!r}, "gguf", quantize="q4_k_m", check=True)
        assert not {{"torch", "transformers"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_folder_is_its_safetensors_first_and_must_not_be_ambiguous(quantised, tmp_path):
    reloom.convert(quantised / "in", tmp_path / "both")
    for name in "a.gguf", "b.gguf":
        (tmp_path / "both" / name).write_bytes((quantised / "out/model.gguf").read_bytes())
    assert reloom.open(tmp_path / "both").source.layout == "hf"
    with pytest.raises(reloom.ReloomError, match=r"a\.gguf, b\.gguf\. Name the file"):
        reloom.open(tmp_path / "both", from_="gguf")


def test_any_value_in_any_key_is_read_or_refused(quantised, tmp_path):
    saved_case(tmp_path / "in", "gemma4_text")
    reloom.convert(tmp_path / "in", tmp_path / "gemma", "gguf")
    values = [
        0,
        1,
        3,
        1 << 31,
        np.int32(-1),
        0.0,
        float("nan"),
        True,
        "",
        "x",
        ["x"],
        np.zeros(0),
        np.arange(6),
    ]
    generator = random.Random(0)
    for folder in quantised / "out", tmp_path / "gemma":
        sound = read_gguf(Location.of(folder / "model.gguf"))
        outcomes = set()
        for key in sound.keys:
            rewrite(tmp_path / "f.gguf", replace(sound, keys=sound.keys | {key: generator.choice(values)}))
            outcomes.add(survives(lambda: reloom.open(tmp_path / "f.gguf")))
        assert outcomes == {True, False}


def test_an_adapter_comes_back_with_its_scales(tmp_path):
    saved_adapter(tmp_path, "patterns", use_rslora=True)
    reloom.convert(tmp_path / "adapter", tmp_path / "lora", "gguf-lora", base=tmp_path / "base", check=True)
    for name in "adapter", "lora":
        reloom.convert(tmp_path / name, tmp_path / f"merged-{name}", base=tmp_path / "base")
    assert reloom.diff(tmp_path / "merged-adapter", tmp_path / "merged-lora", atol=1e-6).equal
    assert not reloom.diff(tmp_path / "base", tmp_path / "merged-lora", atol=1e-3).equal


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "no place for .*magnitude"),
        ({"modules_to_save": ["norm"]}, "no place for .*norm"),
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused(settings, message, tmp_path):
    saved_adapter(tmp_path, "rslora", **settings)
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.convert(tmp_path / "adapter", tmp_path / "lora", "gguf-lora", base=tmp_path / "base")


def test_a_sharded_run_is_exported_to_the_file_that_its_hf_form_gives(tmp_path):
    source = checkpoint("megatron-mixtral-dist-tp2-ep2")
    reloom.convert(source, tmp_path / "hf")
    reloom.convert(tmp_path / "hf", tmp_path / "wanted", "gguf", quantize="q8_0")
    for _ in range(2):  # The second time finds it done.
        reloom.convert(source, tmp_path / "run", "gguf", quantize="q8_0", iterations="all", check=True)
    [file] = (tmp_path / "run").glob("*/model.gguf")
    assert file.read_bytes() == (tmp_path / "wanted/model.gguf").read_bytes()


def test_the_names_and_fusings_of_other_converters_are_read(tmp_path):
    saved_tower(tmp_path / "in", "gemma3")
    saved_case(tmp_path / "sparse", "gemma4_text-experts")

    def swapped(tensors):
        return {
            re.sub("up|down", lambda m: "updown".replace(m[0], ""), name): t for name, t in tensors.items()
        }

    def fused(tensors):
        for name in [name for name in tensors if "gate_exps" in name]:
            both = concat([tensors.pop(name).data, tensors.pop(name.replace("gate", "up")).data], axis=1)
            tensors[name.replace("gate", "gate_up")] = encode(both, F32, name)
        return tensors | {
            "output_norm.weight": encode(tensors["output_norm.weight"].data.reshape((1, 24)), F32, "")
        }

    for source, name, change in ("in", "mmproj.gguf", swapped), ("sparse", "model.gguf", fused):
        reloom.convert(tmp_path / source, out := tmp_path / f"{source}-out", "gguf")
        sound = read_gguf(Location.of(shutil.copytree(out, usual := tmp_path / f"{source}-usual") / name))
        rewrite(out / name, replace(sound, tensors=change(dict(sound.tensors))))
        assert (out / name).read_bytes() != (usual / name).read_bytes()
        assert reloom.diff(usual, out).equal
