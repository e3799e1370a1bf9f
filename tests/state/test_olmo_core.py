"""OLMo-core's saves without OLMo-core: what is refused, the vocabulary, a run's saves and the trainer's position."""

import json
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import reloom
from reloom.layouts.olmo_core.model_reading import described
from reloom.layouts.registry import saves_in
from reloom.opening.checkpoints import Opening
from reloom.storage.location import Location
from tests.conversion.test_watching import watch
from tests.differences import differs
from tests.files import config_of, editing_json
from tests.models import first_output, loaded, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ATTENTION = "block.sequence_mixer"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmo")
    for recipe in ("olmo3", "flex_olmo"):
        source = saved(folder / f"{recipe}-hf", recipe, num_hidden_layers=4)
        reloom.convert(source, folder / recipe, "olmo-core", pad_vocab_multiple=128, check=True)
        (folder / recipe / "reloom.json").unlink()
    return folder


@pytest.fixture
def save(originals, tmp_path):
    return shutil.copytree(originals / "olmo3", tmp_path / "run/step7")


def put(config, path, value):
    *way, last = path.split(".")
    for key in way:
        config = config.setdefault(key, {})
    config[last] = value


def edit(save, **values):
    with editing_json(save / "config.json") as config:
        for path, value in values.items():
            put(config, path, value)


@pytest.mark.parametrize("inner", ["", "model_and_optim", "model_and_optim/.metadata"])
def test_the_save_alone_gives_the_model_back(inner, save, originals):
    result = reloom.diff(save / inner, originals / "olmo3-hf")
    assert result.equal, result.as_dict()


def test_the_spelling_of_earlier_releases(save, originals):
    (save / "config.json").write_text(
        (save / "config.json").read_text().replace("sequence_mixer", "attention")
    )
    assert reloom.diff(save, originals / "olmo3-hf").equal


def test_a_save_without_its_config_takes_either_kind(save, originals, tmp_path):
    (save / "config.json").rename(tmp_path / "experiment.json")
    with pytest.raises(reloom.ReloomError, match="--config"):
        reloom.open(save)
    for config in (tmp_path / "experiment.json", originals / "olmo3-hf"):
        assert reloom.diff(save, originals / "olmo3-hf", for_a={"config": config}).equal


@pytest.mark.parametrize(
    ("recipe", "path", "value", "cause"),
    [
        ("olmo3", "name", "normalized", "model.name is 'normalized'"),
        ("olmo3", "embed_scale", 2.0, "embed_scale is 2.0"),
        ("olmo3", "embedding_norm", {}, "embedding_norm is set"),
        ("olmo3", "lm_head.bias", None, "lm_head.bias is True"),
        ("olmo3", "lm_head.layer_norm.eps", 0.1, "one for all"),
        ("olmo3", "vocab_size", 256, "128 rows"),
        ("olmo3", "n_layers", 10**9, "limit"),
        ("olmo3", "block_overrides.9", {}, "names the layer 9"),
        ("olmo3", "block.name", "default_scaled", "'default_scaled'"),
        ("olmo3", "block._CLASS_", "mine.Block", "'mine.Block'"),
        ("olmo3", "block.attention_residual_alpha", 0.5, "attention_residual_alpha is 0.5"),
        ("olmo3", "block.layer_norm.name", None, "layer_norm.name is 'default'"),
        ("olmo3", f"{ATTENTION}.softmax_scale", 0.3, "softmax_scale, whose effect"),
        ("olmo3", f"{ATTENTION}.clip_qkv", 8.0, "clip_qkv is 8.0"),
        ("olmo3", f"{ATTENTION}.type", "gated_delta_net", "gated_delta_net"),
        ("olmo3", f"{ATTENTION}.sliding_window.pattern", [5, 0], "must list sizes"),
        ("olmo3", f"{ATTENTION}.sliding_window.pattern", [5, 3], "No family .* In olmo3:\n  window"),
        ("olmo3", f"{ATTENTION}.rope.scaling._CLASS_", "a.PIRoPEScalingConfig", "In olmo3:\n  rope_scaling"),
        ("flex_olmo", "block.feed_forward_moe.shared_mlp", {}, "shared_mlp is set"),
        ("flex_olmo", "block.feed_forward_moe.router.normalize_expert_weights", 2.0, "weights is 2.0"),
        ("flex_olmo", "block.feed_forward_moe.name", "default", "has the shape"),
    ],
)
def test_a_model_that_no_family_computes_is_refused(recipe, path, value, cause, originals, tmp_path):
    edit(save := shutil.copytree(originals / recipe, tmp_path / "save"), **{f"model.{path}": value})
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.open(save)


def paths_in(config, start=""):
    for key, value in config.items():
        yield start + key
        yield from paths_in(value, f"{start}{key}.") if isinstance(value, dict) else ()


def test_a_damaged_config_is_read_or_refused(originals):
    chance, refused = random.Random(0), 0
    for _ in range(600):
        model = config_of(originals / chance.choice(["olmo3", "flex_olmo"]))["model"]
        put(
            model,
            chance.choice([*paths_in(model)]),
            chance.choice([None, 0, -1, 1e300, 1e-9, "x", [], [[]], {}, True]),
        )
        try:
            described(model, 64)
        except reloom.ReloomError:
            refused += 1
    assert 300 < refused < 600


def test_another_familys_config_does_not_move_the_norms(save, hf_folder):
    with pytest.raises(reloom.ReloomError, match=r"is no qwen3:(.|\n)*input_norms is False"):
        reloom.open(save, config=hf_folder("qwen3"))


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("qwen2", "attention_output_bias"),
        ("gemma2", "attention_cap"),
        ("qwen3_next", "DeltaNet"),
        ("bert", "decoder"),
    ],
)
def test_what_olmo_core_cannot_compute_is_not_written(recipe, cause, hf_folder, tmp_path):
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(hf_folder(recipe), tmp_path / "out", "olmo-core")


@pytest.mark.parametrize("recipe", ["olmo3", "flex_olmo"])
def test_no_megatron_builds_them(recipe, originals, tmp_path):
    with pytest.raises(reloom.ReloomError, match=r"input_norms|qk_norm_across_heads"):
        reloom.convert(originals / recipe, tmp_path / "out", "megatron")


def test_olmo3s_base_for_the_layers_with_a_window_is_not_guessed(originals, tmp_path):
    source = shutil.copytree(originals / "olmo3-hf", tmp_path / "hf")
    edit(source, rope_parameters=None, rope_theta=700.0)
    with pytest.raises(reloom.ReloomError, match="700 in transformers 4, and 500000 in transformers 5"):
        reloom.convert(source, tmp_path / "out", "olmo-core")
    reloom.convert(source, tmp_path / "same")
    assert torch.equal(first_output(loaded(tmp_path / "same")), first_output(loaded(source)))
    settled = reloom.open(source, set={"rope_parameters": {"sliding_attention": {"rope_theta": 700.0}}})
    assert settled.structure.each("rope_theta") == [700.0] * 4


def test_the_vocabulary_is_the_tokenizers(save, originals):
    def size(**options):
        return reloom.open(save, **options).structure["vocab_size"]

    edit(save, **{"dataset.tokenizer.vocab_size": 105})
    assert (size(), size(config=originals / "olmo3-hf"), size(set={"vocab_size": 128})) == (105, 105, 128)
    edit(save, dataset=None)
    assert (size(), size(config=originals / "olmo3-hf")) == (128, 101)


def test_a_save_is_finished_once_its_last_file_is_there(save):
    def unfinished():
        return [each.unfinished for each in saves_in(Location.of(save.parent))]

    newest = shutil.copytree(save, save.with_name("step10"))
    shutil.copytree(save, save.with_name("step11-tmp"))
    assert unfinished() == ["", ""]
    (newest / "config.json").unlink()
    assert unfinished() == ["", "it has no config.json"]
    (newest / "train").mkdir()
    assert unfinished() == ["", "it has no .metadata.json"]
    (newest / "model_and_optim/.metadata").unlink()
    assert unfinished() == ["", "it has no model_and_optim/.metadata"]
    with pytest.raises(reloom.ReloomError, match="did not finish"):
        reloom.open(newest)


def test_watch_exports_each_save_once_it_is_finished(save, tmp_path, monkeypatch):
    def exports():
        return sorted(config.parent.name for config in tmp_path.glob("out/*/config.json"))

    def events():
        yield
        newest = shutil.copytree(save, save.with_name("step10"))
        (newest / "train").mkdir()
        yield from [None] * 3
        assert exports() == ["step7"]
        (newest / ".metadata.json").write_text('{"version": "3.0.0"}')
        yield from [None] * 3

    assert watch(monkeypatch, events(), save.parent, tmp_path / "out")[0] == 130
    assert exports() == ["step10", "step7"]


def test_overwrite_replaces_a_save_and_spares_what_else_is_there(save, originals):
    (save / "data_paths.txt").write_text("mine")
    reloom.convert(originals / "flex_olmo", save, overwrite=True)
    assert not list(save.glob("model_and_optim/*")) and (save / "data_paths.txt").exists()


@pytest.fixture(scope="module")
def torch_run(originals):
    model = loaded(originals / "olmo3-hf")
    optimizer = torch.optim.AdamW([{"params": list(model.model.parameters()), "initial_lr": 0.5}], lr=0.4)
    for _ in range(2):
        model(torch.tensor([[3, 4]])).logits.sum().backward()
        optimizer.step()

    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=originals / "torch", no_dist=True)
    model.config.save_pretrained(originals / "torch")
    reloom.convert(
        originals / "torch",
        originals / "trained",
        "olmo-core",
        optimizer=True,
        tokens_per_step=128,
        check=True,
    )
    return originals / "torch"


@pytest.fixture
def trained(torch_run, tmp_path):
    return shutil.copytree(torch_run.with_name("trained"), tmp_path / "trained")


def test_the_count_of_tokens_and_the_padding_are_not_made_up(torch_run):
    differs(torch_run, "training-setting", "olmo-core", optimizer=True)
    differs(
        torch_run.with_name("trained"), "training-setting", "olmo-core", optimizer=True, pad_vocab_multiple=8
    )


def test_the_trainers_position_and_what_is_frozen(trained):
    training = Opening(optimizer=True).model(trained).training
    assert (training.iteration, training.tokens, training.samples) == (2, 256, 4)
    assert config_of(trained)["model"]["freeze_params"] == ["lm_head.w_out.weight"]


def test_the_next_rate_follows_a_scheduler_that_counts_tokens(trained):
    scheduler = {
        "_CLASS_": "a.LinearWithWarmup",
        "units": "tokens",
        "warmup": 128,
        "t_max": 768,
        "alpha_f": 0,
    }
    edit(trained, **{"train_module.scheduler": scheduler})
    training = Opening(optimizer=True).model(trained).training
    assert training.groups[0].lr == pytest.approx(0.3)
    assert [training.schedule.share(taken) for taken in (3, 5)] == pytest.approx([0.4, 0])


@pytest.mark.parametrize(
    ("path", "value", "name"),
    [
        ("scheduler", {"_CLASS_": "mine.Scheduler"}, "next-rate"),
        ("scheduler", {"_CLASS_": "a.CosWithWarmup", "warmup": 90}, "next-rate"),
        ("optim", {"_CLASS_": "a.SkipStepAdamWConfig", "step_increment_bugfix": False}, "training-setting"),
    ],
)
def test_a_run_that_would_go_on_otherwise(path, value, name, trained):
    edit(trained, **{f"train_module.{path}": value})
    differs(trained, name, "dcp", optimizer=True)


def test_experts_with_a_capacity(originals, tmp_path):
    """They are square, so their shapes fit either kind."""
    source = saved(tmp_path / "hf", "flex_olmo", intermediate_size=24, num_hidden_layers=1)
    reloom.convert(source, save := tmp_path / "save", "olmo-core")
    edit(save, **{"model.block.feed_forward_moe.name": "default"})
    differs(save, "expert-capacity")
    (save / "config.json").write_text(json.dumps(config_of(source)))
    with pytest.raises(reloom.ReloomError, match="square"):
        reloom.open(save)
