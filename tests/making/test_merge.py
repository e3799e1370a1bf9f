"""Each method against a few lines of torch. tests/frameworks/mergekit has the real mergekit as the judge."""

import json
import os
import pickle
import random
import shutil

import numpy as np
import peft
import pytest
import torch

import reloom
from reloom.conversion.convert import Conversion
from reloom.conversion.merging import Merging
from tests.files import GOLDEN, assert_same_tensors, editing_json, editing_tensors, tensors_in
from tests.making.conftest import moved, report_in, run, trained_tokenizer
from tests.models import first_output, loaded


def mean(tensors, weights):
    return sum(w * t for w, t in zip(weights, tensors, strict=True)) / sum(weights)


def ema(tensors, weights):
    average = tensors[0]
    for tensor in tensors[1:]:
        average = 0.8 * average + 0.2 * tensor
    return average


def slerp(tensors, weights):
    (a, b), t = tensors, weights[1] / sum(weights)
    cosine = (a * b).sum() / a.norm() / b.norm()
    angle = cosine.acos()
    return (
        a.lerp(b, t)
        if cosine.abs() > 0.9995
        else (a * ((1 - t) * angle).sin() + b * (t * angle).sin()) / angle.sin()
    )


def task_arithmetic(tensors, weights):
    return tensors[0] + sum(w * (t - tensors[0]) for w, t in zip(weights, tensors[1:], strict=True))


def ties(tensors, weights):
    changes = torch.stack([(t - tensors[0]).float().double().flatten() for t in tensors[1:]])
    order = changes.abs().argsort(dim=1, descending=True, stable=True)
    changes.scatter_(1, order[:, max(1, order.shape[1] // 2) :], 0)
    weights = torch.tensor(weights)[:, None].double()
    agrees = changes.sign() == torch.where((changes * weights).sum(0) >= 0, 1, -1)
    change = (changes * weights * agrees).sum(0) / (weights * agrees).sum(0).clamp(min=1e-9)
    return tensors[0] + change.view_as(tensors[0])


CASES = {
    "mean": (mean, [1, 2, 5]),
    "ema": (ema, [1, 1, 1]),
    "slerp": (slerp, [3, 1]),
    "task-arithmetic": (task_arithmetic, [0.5, -1, 2]),
    "ties": (ties, [1, 2, 0.5]),
}


@pytest.mark.parametrize("method", CASES)
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [("phi3", torch.float32), ("qwen3_next", torch.float32), ("llama-tied", torch.bfloat16)],
)
def test_each_method_from_sources_in_other_layouts(family, tmp_path, method, recipe, dtype):
    reference, weights = CASES[method]
    base, *tuned = family(recipe, len(weights), dtype=dtype)
    with editing_tensors(base) as tensors:
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
    reloom.convert(tuned[0], tmp_path / "run", "megatron", tp=2, pp=2)
    against = {"base": base} if reference in (task_arithmetic, ties) else {}
    sources = [tmp_path / "run", *tuned[1:]]
    reloom.merge(sources, tmp_path / "out", method=method, weights=weights, check=True, **against)
    *terms, got = (loaded(folder).state_dict() for folder in (*against.values(), *tuned, tmp_path / "out"))
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()} == {dtype}
    assert got.keys() == terms[0].keys()
    for name, tensor in got.items():
        wanted = reference([each[name].double() for each in terms], weights)
        # Half a step of the dtype is what rounding once allows.
        torch.testing.assert_close(tensor.double(), wanted, rtol=torch.finfo(dtype).eps * 0.501, atol=1e-6)


def test_dare_keeps_a_random_share_and_the_expected_change(family, tmp_path):
    base, a, b = family("llama", 2)
    for name, seed in (("out", 0), ("other", 1)):
        reloom.merge(
            [a, b], tmp_path / name, method="dare", base=base, density=0.3, weights=[1, 0], seed=seed
        )
    start, end, got, other = (
        torch.cat([t.flatten() for _, t in sorted(tensors_in(folder).items())])
        for folder in (base, a, tmp_path / "out", tmp_path / "other")
    )
    kept = got != start
    assert kept.float().mean() == pytest.approx(0.3, abs=0.01)
    assert (kept & (other != start)).float().mean() == pytest.approx(0.09, abs=0.01)
    assert (kept[1:] & kept[:-1]).float().mean() == pytest.approx(0.09, abs=0.01)
    torch.testing.assert_close((got - start)[kept], (end - start)[kept] / 0.3, atol=1e-6, rtol=0)
    reloom.merge([a, a], tmp_path / "twice", method="dare", base=base, density=0.3)
    masks = [
        (t != tensors_in(base)[n]).float() for n, t in tensors_in(tmp_path / "twice").items() if "up_" in n
    ]
    assert torch.stack(masks).mean() == pytest.approx(1 - 0.7**2, abs=0.02)  # The sources draw apart.
    assert not torch.equal(masks[0], masks[1])


@pytest.mark.parametrize("method", [*CASES, "dare"])
def test_a_value_does_not_depend_on_its_window_or_its_process(family, tmp_path, method, monkeypatch):
    monkeypatch.setattr("reloom.tensor.combined.STEP", 100)
    monkeypatch.setattr("reloom.tensor.combined._TRANSPOSED_STEP", 150)
    base, *tuned = family("gpt2", 2, dtype=torch.bfloat16)
    against = {"base": base} if method in ("task-arithmetic", "ties", "dare") else {}
    merging, draw = Merging(tuned, method, [2, 1], {}, None, None, False), random.Random(0)
    model = merging._merged(Conversion.of("hf", **against), tuned, tmp_path / "out")
    monkeypatch.undo()
    for tensor in list(model.weights.values())[:14]:
        whole = tensor.read()
        starts = tuple(draw.randrange(size) for size in tensor.shape)
        sizes = tuple(draw.randint(1, size - start) for size, start in zip(tensor.shape, starts, strict=True))
        reloom.tensor.memo._known.cache_clear()
        monkeypatch.setattr("reloom.tensor.combined.STEP", draw.randint(30, 200))
        window = pickle.loads(pickle.dumps(tensor.window(starts, sizes))).read()
        assert np.array_equal(
            window, whole[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]
        )


def test_what_no_source_changed_keeps_its_bits(hf_folder, tmp_path):
    source = hf_folder("deepseek_v4")  # It has a table of whole numbers.
    copies = [shutil.copytree(source, tmp_path / f"copy-{n}") for n in range(3)]
    reloom.merge(copies, tmp_path / "out", weights=[0.1, 0.7, 0.3])
    assert reloom.diff(source, tmp_path / "out").equal
    with editing_tensors(copies[1]) as tensors:
        next(t for name, t in tensors.items() if "tid2eid" in name)[5] += 1
    with pytest.raises(reloom.ReloomError, match="of copy-1 differs, and whole numbers cannot be merged"):
        reloom.merge(copies, tmp_path / "no")


def test_adapters_among_the_sources(family, tmp_path):
    base, tuned = family("llama-tied", 1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(loaded(base), config)
    adapted.save_pretrained(tmp_path / "lora")
    adapted.merge_and_unload().save_pretrained(tmp_path / "by-peft")
    report = reloom.merge([tmp_path / "lora", tuned], tmp_path / "out", base=base)
    for name, tensor in tensors_in(tmp_path / "out").items():
        torch.testing.assert_close(
            tensor, (tensors_in(tmp_path / "by-peft")[name] + tensors_in(tuned)[name]) / 2
        )
    assert [(each["source"], each["layout"]) for each in report.sources] == [
        ("lora", "peft"),
        ("tuned-0", "hf"),
    ]
    assert report_in(tmp_path / "out")["steps"] == [{"step": "merge", "method": "mean", "weights": [1, 1]}]
    assert str(tmp_path) not in (tmp_path / "out/reloom.json").read_text()


def test_a_model_with_no_table(tmp_path):
    from tests.models import ENCODER, randomised

    randomised(
        "MobileBertForMaskedLM", **ENCODER, embedding_size=8, intra_bottleneck_size=24
    ).save_pretrained(tmp_path / "a")
    b = moved(tmp_path / "a", tmp_path / "b", 0)
    assert reloom.open(b).structure is None
    reloom.merge([tmp_path / "a", b], tmp_path / "out", weights="0, 1", check=True)
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(loaded(b)))


def test_sources_that_differ_are_refused_by_name(family, hf_folder, tmp_path):
    _, a, b = family("llama-tied", 2)

    def refusal(*sources, **options):
        with pytest.raises(reloom.ReloomError) as caught:
            reloom.merge(sources or [a, b], tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
        return caught.value

    assert "layers is 4 against 12" in str(refusal(a, hf_folder("llama")))
    trained_tokenizer(a, 50)
    trained_tokenizer(b, 50, specials=("<pad>", "</s>", "<s>"))
    with editing_json(a / "config.json") as config:
        config["rms_norm_eps"] = 0.5
    for folder in (a, b):
        (folder / "modules.json").write_text('[{"path": "2_Dense"}]')
        (folder / "2_Dense").mkdir()
        (folder / "2_Dense/model.safetensors").write_text(folder.name)
    both = refusal()
    assert "2_Dense/model.safetensors differs" in str(both)
    assert both.accept == ["source-settings", "source-tokens"]
    assert "norm_eps is 0.5" in str(both) and "The token 1 is '<s>' against '</s>'" in str(both)
    with editing_tensors(b) as tensors:
        tensors["model.norm.weight"][3] = torch.nan
    for method in ("mean", "slerp", "ties", "dare"):
        base = {"base": tmp_path / "llama-tied"} if method in ("ties", "dare") else {}
        assert "of tuned-1 holds NaN" in str(refusal(accept=both.accept, method=method, **base))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--weights 1,2,3", "3 numbers"),
        ("--weights 1,-1", "above 0"),
        ("--weights 1,nan", "finite"),
        ("--weights 1;2", "not a list"),
        ("--method ties", "--base"),
        ("--method nearest", "not one of"),
        ("--density 0.5", "ties or dare"),
        ("--method ema --decay 1", "below 1"),
        ("--watch", "--last"),
        ("--last 2", "one source"),
        ("--base {0}", "no use for --base"),
        ("--to peft", "whole model"),
    ],
)
def test_mistaken_flags(hf_folder, tmp_path, flags, cause):
    source = hf_folder("llama-tied")
    done = run("merge", source, source, tmp_path / "out", *flags.format(source).split(), "--json")
    assert json.loads(done.stdout)["code"] == "usage" and cause in done.stderr


def test_a_forgotten_destination_replaces_no_source(family):
    _, a, b, c = family("llama-tied", 3)
    before = tensors_in(c)
    assert "already exists" in run("merge", a, b, c).stderr
    assert "source" in run("merge", a, c, c, "--overwrite").stderr
    assert_same_tensors(tensors_in(c), before)


def test_resuming_knows_the_order_and_the_weights(family, tmp_path):
    _, a, b = family("llama-tied", 2)
    os.utime(b / "model.safetensors", ns=(0, (a / "model.safetensors").stat().st_mtime_ns))
    reloom.merge([a, b], tmp_path / "out", weights=[1, 2])
    assert reloom.merge([a, b], tmp_path / "out", weights=[1, 2], resume=True).was_finished
    for sources, weights in (([b, a], [1, 2]), ([a, b], [2, 1])):
        with pytest.raises(reloom.ReloomError, match="already exists"):
            reloom.merge(sources, tmp_path / "out", weights=weights, resume=True)


def test_the_last_sources_optimizer_goes_on(tmp_path):
    source = GOLDEN / "state-zero3-qwen3-tied-w3/checkpoint"
    reloom.convert(source, tmp_path / "dcp", "dcp", optimizer=True)
    reloom.merge([source, tmp_path / "dcp"], tmp_path / "out", "dcp", optimizer=True, check=True)
    assert reloom.diff(source, tmp_path / "out", optimizer=True).equal


def saving(source, run_folder, step):
    folder = moved(source, run_folder / f"checkpoint-{step}", step)
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def is_the_mean(folder, saves):
    name = "model.norm.weight"
    return torch.allclose(
        tensors_in(folder)[name], sum(tensors_in(save)[name] for save in saves) / len(saves)
    )


def test_a_runs_last_saves(hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    saves = [saving(source, tmp_path / "run", step) for step in (8, 9, 10, 11)]
    (saves[-1] / "trainer_state.json").unlink()
    report = reloom.merge(tmp_path / "run", tmp_path / "out", last=2)
    assert is_the_mean(tmp_path / "out", saves[1:3]) and "checkpoint-11 is passed over" in report.warnings[0]
    assert run("merge", tmp_path / "run", tmp_path / "named", "--iterations", "8,10").returncode == 0
    assert is_the_mean(tmp_path / "named", saves[:3:2])
    with pytest.raises(reloom.ReloomError, match="the 3 finished saves"):
        reloom.merge(tmp_path / "run", tmp_path / "no", last=4)


def test_a_rolling_average(hf_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.conversion.watching.POLL_SECONDS", 0)
    source, run_folder, out = hf_folder("llama-tied"), tmp_path / "run", tmp_path / "out"

    def watch(folder=out):
        return Merging([run_folder], "mean", None, {}, 2, None, True).run(Conversion.of("hf"), folder)

    saves, averages = [saving(source, run_folder, 1)], watch()
    assert "cannot be averaged yet" in next(averages).save.unfinished
    for step in (2, 3):
        saves.append(saving(source, run_folder, step))
        assert next(averages).report and is_the_mean(out, saves[-2:])
    shutil.rmtree(saves[-1])  # The run starts again from the save before.
    moved(saving(source, tmp_path, 30), saves[-1], 7)
    assert next(averages).report and is_the_mean(out, saves[-2:])
    assert next(watch()).report.was_finished
    saves.append(saving(source, run_folder, 4))
    assert next(watch()).report and is_the_mean(out, saves[-2:])
    reloom.convert(source, tmp_path / "precious")
    with pytest.raises(reloom.ReloomError, match="already exists"):
        next(watch(tmp_path / "precious"))
