"""A save records no settings. They come from the config or the run's flags, and are never guessed in silence."""

import json
import random
import shutil
import struct

import pytest

import reloom
from reloom.containers.tf_messages import message
from reloom.layouts.maxtext import schedule
from reloom.layouts.maxtext.flags import DEFAULTS
from reloom.model.schedule import Schedule
from tests.differences import differs
from tests.files import config_of
from tests.maxtext.cases import CASES, source
from tests.maxtext.saves import LLAMA, MOE
from tests.models import LLAMA3, saved

SAVED_AT = 1_798_700_755


def flags_of(case):
    return json.loads((case / "case.json").read_text())["maxtext_flags"]


def log(run, begun, flags):
    """Writes the flags as tensorboardX does, and half a record after them."""
    records = b""
    for name, text in flags.items():
        event = message("Event")()
        event.summary.values.add(tag=f"{name}/text_summary").tensor.texts.append(text.encode())
        records += struct.pack("<Q4x", event.ByteSize()) + event.SerializeToString() + bytes(4)
    (run / "tensorboard/run").mkdir(parents=True, exist_ok=True)
    (run / f"tensorboard/run/events.out.tfevents.{begun}.host").write_bytes(records + records[:20])


@pytest.fixture
def run(tmp_path):
    shutil.copytree(LLAMA / "checkpoint", tmp_path / "run/checkpoints")
    return tmp_path / "run"


def without_records(folder):
    for file in (folder / "reloom.json", folder / "config.json", *folder.glob("*/_CHECKPOINT_METADATA")):
        file.unlink()
    return folder


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("llama", "gemma3_text")])
def test_the_printed_flags_alone_describe_the_model(case, tmp_path):
    start = source(tmp_path / "start", case, num_hidden_layers=4 if "deepseek" in case else 2)
    flags = reloom.convert(start, tmp_path / "there", "maxtext").load_flags
    (tmp_path / "flags.yml").write_text("\n".join(flag.replace("=", ": ", 1) for flag in flags))
    reloom.convert(without_records(tmp_path / "there"), tmp_path / "back", config=tmp_path / "flags.yml")
    found = reloom.diff(start, tmp_path / "back")
    # Gemma's scale of the scores is folded into the queries, so the flags cannot tell it.
    assert [each.name for each in found.settings if each.arithmetic] == ["attention_scale_size"] * (
        case == "gemma2"
    )
    assert case == "gemma2" or found.largest_error < 1e-6


def test_bfloat16_comes_back_bit_for_bit(tmp_path):
    reloom.convert(source(tmp_path / "wide", "gemma2"), start := tmp_path / "start", dtype="bf16")
    reloom.convert(start, tmp_path / "there", "maxtext", check=True)
    reloom.convert(tmp_path / "there", tmp_path / "back")
    assert (tmp_path / "back/model.safetensors").read_bytes() == (start / "model.safetensors").read_bytes()


def test_the_log_that_was_begun_last_before_the_save_gives_the_settings(run, tmp_path):
    with pytest.raises(reloom.ReloomError, match="records neither its family"):
        reloom.open(run)
    flags = flags_of(LLAMA) | {"decoder_block": "DecoderBlockType.LLAMA2", "rope_type": "RopeType.DEFAULT"}
    for begun, base in ((SAVED_AT - 99, "1"), (SAVED_AT - 9, "5000"), (SAVED_AT + 9, "2")):
        log(run, begun, flags | {"rope_max_timescale": base})
    assert reloom.diff(run, LLAMA / "checkpoint", for_b={"config": LLAMA / "config.json"}).equal
    (stock := tmp_path / "stock.json").write_text(json.dumps(config_of(LLAMA) | {"rms_norm_eps": 1e-6}))
    assert "norm_eps is 1e-06, but MaxText has 1e-05" in differs(run, "maxtext-flags", config=stock)
    assert reloom.convert(run, tmp_path / "longer", set={"rope_theta": 9e4}).config["rope_theta"] == 9e4


def test_a_log_of_another_family_or_form_is_refused(run):
    log(run, SAVED_AT - 9, flags_of(LLAMA) | {"decoder_block": "qwen2"})
    with pytest.raises(reloom.ReloomError, match=r"is of a llama, but .* decoder_block=qwen2"):
        reloom.open(run, config=LLAMA / "config.json")
    log(run, SAVED_AT - 8, flags_of(LLAMA) | {"rope_min_timescale": "2"})
    with pytest.raises(reloom.ReloomError, match="rope_min_timescale=2"):
        reloom.open(run)
    log(run, SAVED_AT - 7, flags_of(LLAMA) | {"head_dim": "six"})
    with pytest.raises(reloom.ReloomError, match="head_dim should be like 128, not 'six'"):
        reloom.open(run)


def test_a_models_file_selects_the_rope_by_its_name(run, tmp_path):
    text = "\n".join(f"{name}: {value}" for name, value in flags_of(LLAMA).items())
    for name, kind in (("llama3.1-8b.yml", "llama3"), ("llama3.3-70b.yml", None)):
        (tmp_path / name).write_text(text)
        assert (reloom.open(run, config=tmp_path / name).config["rope_scaling"] or {}).get(
            "rope_type"
        ) == kind


@pytest.mark.parametrize(
    ("case", "flag"), [("qwen2", "rope_interleave"), ("llama-tied", "normalize_embedding_logits")]
)
def test_what_no_config_tells_is_a_guess(case, flag, tmp_path):
    reloom.convert(start := source(tmp_path / "start", case), there := tmp_path / "there", "maxtext")
    assert f"--set {flag}=" in differs(without_records(there), "guessed-setting", config=start)
    errors = [
        reloom.diff(start, there, for_b={"config": start, "set": {flag: value}}).largest_error
        for value in (False, True)
    ]
    assert errors[0] < 1e-6 < 0.1 < errors[1]


def test_a_config_that_maxtext_cannot_have_run(run, tmp_path):
    scaled = {"rope_scaling": LLAMA3 | {"factor": 32.0}, "max_position_embeddings": 9000}
    assert "rope_scaling" in differs(run, "maxtext-flags", config=LLAMA / "config.json", set=scaled)


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("mistral", {}, "window is 5"),
        ("llama-bias", {}, "qkv_bias"),
        ("qwen3", {"rope_theta": 77.5}, "rope_theta is 77.5"),
        ("qwen3_moe", {}, "feed"),
        ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": False}, "router_normalised"),
        ("gemma2", {}, "norm_eps"),
        ("gemma3_text", {"rms_norm_eps": 1e-6}, "window"),
        ("deepseek_v3", {}, "rope_scaling"),
        ("phi3", {}, "not for phi3"),
    ],
)
def test_what_maxtext_cannot_compute_is_refused(recipe, settings, cause, tmp_path):
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(saved(tmp_path / "start", recipe, **settings), tmp_path / "out", "maxtext")


def test_gemma_3s_published_config_serves_for_its_text(tmp_path):
    reloom.convert(
        start := source(tmp_path / "start", "gemma3_text", num_hidden_layers=2), tmp_path / "there", "maxtext"
    )
    (whole := tmp_path / "whole.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": config_of(start)})
    )
    assert (
        reloom.diff(start, without_records(tmp_path / "there"), for_b={"config": whole}).largest_error < 1e-6
    )


def test_a_rate_that_is_still_rising_to_a_constant():
    shape = Schedule(style="constant", warmup=7)
    assert schedule.schedule_of(DEFAULTS | schedule.flags_for(shape, 3)) == shape


def test_a_schedule_comes_back_from_its_fractions():
    chance = random.Random(0)
    for _ in range(3000):
        end = chance.choice([chance.randint(2, 60), chance.randint(2, 10**6)])
        warmup = chance.choice([0, chance.randrange(end)])
        start = chance.choice([warmup, chance.randrange(warmup, end)])
        shape = Schedule(
            style=chance.choice(["linear", "cosine"]),
            warmup=warmup,
            decay_from=start,
            decay_to=end,
            floor=0.2,
        )
        flags = DEFAULTS | schedule.flags_for(shape, 1)
        assert schedule.schedule_of(flags) == shape
        assert (
            flags["lr_schedule_type"] != "wsd"
            or flags["warmup_steps_fraction"] + flags["wsd_decay_steps_fraction"] <= 1
        )


def test_a_moe_is_not_taken_for_a_dense_model():
    with pytest.raises(
        reloom.ReloomError, match=r"lacks 3 of the arrays .*\nNo rule places these: .*moe_block"
    ):
        reloom.open(MOE / "checkpoint", config=LLAMA / "config.json")
