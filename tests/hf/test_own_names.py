"""Models without a table are held to the catalogue, and what reloom cannot know is a difference."""

import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

import reloom
from tests.files import config_of, editing_json, editing_tensors, tensors_in
from tests.models import DECODER, build, first_output, loaded, randomised, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def refusal_of(source, out, **options):
    with pytest.raises(reloom.ReloomError) as refusal:
        reloom.convert(source, out, **options)
    return refusal.value


def assert_computes(folder, model):
    torch.testing.assert_close(first_output(loaded(folder)), first_output(model), atol=1e-5, rtol=0)


@pytest.fixture
def cohere():
    return randomised(
        "CohereForCausalLM",
        **DECODER,
        use_qk_norm=True,
        tie_word_embeddings=False,
        architectures=["CohereForCausalLM"],
    )


def in_dcp(model, folder, state=None):
    dcp.save({"model": state or model.state_dict()}, checkpoint_id=folder, no_dist=True)
    model.config.save_pretrained(folder)
    return folder


def test_another_trainers_names_under_a_config_without_a_table(cohere, tmp_path):
    state = {name.replace("model.layers", "blocks"): tensor for name, tensor in cohere.state_dict().items()}
    assert "at random" in str(refusal_of(in_dcp(cohere, tmp_path / "in", state), tmp_path / "out"))


@pytest.mark.parametrize("options", [{"set": {"vocab_size": 90}}, {"drop": "*q_norm*"}])
def test_an_option_that_leaves_the_model_unfit(options, cohere, tmp_path):
    cohere.save_pretrained(tmp_path / "in")
    assert refusal_of(tmp_path / "in", tmp_path / "out", **options).code == "refused"


def test_a_missing_head_is_not_taken_for_a_bare_model(cohere, tmp_path):
    for model in (cohere, build("qwen3", architectures=["Qwen3ForCausalLM"])):
        state = {name: tensor for name, tensor in model.state_dict().items() if "lm_head" not in name}
        source = in_dcp(model, tmp_path / model.config.model_type, state)
        assert "lm_head.weight" in str(refusal_of(source, tmp_path / "out"))


@pytest.mark.parametrize("stem", ["Olmo", "Qwen3"])
def test_an_embedding_model_under_its_language_models_config(stem, tmp_path):
    (model := randomised(f"{stem}Model", **DECODER, head_dim=6)).save_pretrained(source := tmp_path / "in")
    with editing_json(source / "config.json") as config:
        config["architectures"] = [f"{stem}ForCausalLM"]
    reloom.convert(source, tmp_path / "out")
    assert_computes(tmp_path / "out", model)


def test_layers_that_the_settings_leave_out(cohere, tmp_path):
    cohere.save_pretrained(source := tmp_path / "in")
    fewer = {"num_hidden_layers": 3}
    assert refusal_of(source, tmp_path / "out", set=fewer).accept == ["unused-tensors"]
    reloom.convert(source, tmp_path / "out", set=fewer, drop="model.layers.3.*")
    assert len(loaded(tmp_path / "out").model.layers) == 3


def test_a_model_with_its_own_code_is_believed_only_as_it_was_published(cohere, tmp_path):
    cohere.save_pretrained(tmp_path / "published")
    for source in (tmp_path / "published", in_dcp(cohere, tmp_path / "run")):
        with editing_json(source / "config.json") as config:
            config |= {"model_type": "heron", "architectures": ["HeronForCausalLM"]}
    assert not reloom.convert(tmp_path / "published", tmp_path / "a").warnings
    assert refusal_of(tmp_path / "published", tmp_path / "b", drop="lm_head.*").accept == ["unknown-model"]
    assert refusal_of(tmp_path / "run", tmp_path / "b").accept == ["unknown-model"]
    reloom.convert(tmp_path / "run", tmp_path / "b", accept=["unknown-model"])
    assert tensors_in(tmp_path / "b").keys() == cohere.state_dict().keys()


def test_torchs_loader_finds_fused_experts_and_a_tied_head_in_a_dcp_output(tmp_path):
    model = randomised("PhimoeForCausalLM", **DECODER, num_local_experts=12, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "in")
    reloom.convert(tmp_path / "in", tmp_path / "out", "dcp", check=True)
    state = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    dcp.load({"model": state}, checkpoint_id=tmp_path / "out", no_dist=True)
    torch.testing.assert_close(state, dict(model.state_dict()), atol=0, rtol=0)
    assert reloom.diff(tmp_path / "in", tmp_path / "out").equal
    with editing_tensors(tmp_path / "in") as tensors:
        for name in [name for name in tensors if "experts.3." in name]:
            tensors[name.replace("experts.3.", "experts.12.")] = tensors.pop(name)
    assert "do not make up" in str(refusal_of(tmp_path / "in", tmp_path / "renumbered"))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [("gpt2", {"add_cross_attention": True}), ("qwen3_vl_moe", {}), ("mistral3", {})],
)
def test_a_variant_that_a_table_cannot_express_keeps_its_names(recipe, settings, tmp_path):
    text = {"qwen3_vl_moe": {"moe_intermediate_size": 12}, "mistral3": {"model_type": "qwen2"}}.get(recipe)
    if text:
        own = build(recipe).config.text_config.to_dict() if recipe != "mistral3" else DECODER
        settings = {"text_config": own | text}
    source = saved(tmp_path / "in", recipe, **settings)
    reloom.convert(source, tmp_path / "out")
    assert_computes(tmp_path / "out", loaded(source))
    assert "converts to hf only" in str(refusal_of(source, tmp_path / "run", to="megatron"))
    with editing_tensors(source) as tensors:
        del tensors[max(name for name in tensors if ".1." in name)]
    assert refusal_of(source, tmp_path / "cut").code == "refused"


def test_a_config_of_a_billion_layers_is_refused_at_once(cohere, tmp_path):
    cohere.save_pretrained(tmp_path / "in")
    started = time.process_time()
    assert "far more" in str(refusal_of(tmp_path / "in", tmp_path / "out", set={"num_hidden_layers": 10**9}))
    assert time.process_time() - started < 10


def test_a_classifier_without_its_head_or_its_pooler(tmp_path):
    source, out = saved(tmp_path / "in", "bert", "BertForSequenceClassification"), tmp_path / "out"
    assert refusal_of(source, out, drop="*pooler*").accept == ["random-head"]
    with editing_tensors(source) as tensors:
        del tensors["classifier.weight"], tensors["classifier.bias"]
    assert refusal_of(source, out).accept == ["random-head"]
    reloom.convert(source, out, set={"architectures": "BertModel"})
    assert type(loaded(out)).__name__ == "BertModel"


def test_heads_that_no_class_holds_together(hf_folder, tmp_path):
    with editing_tensors(source := hf_folder("qwen2")) as tensors:
        tensors["score.weight"] = torch.ones(1, 24)
    assert refusal_of(source, tmp_path / "out").accept == ["lost-head"]
    reloom.convert(source, tmp_path / "out", drop="score.weight")


def test_an_untied_t5_without_its_head_is_a_guess(hf_folder, tmp_path):
    with editing_json((source := hf_folder("t5")) / "config.json") as config:
        config["tie_word_embeddings"] = False
        del config["scale_decoder_outputs"]
    assert refusal_of(source, tmp_path / "out").accept == ["guessed-setting"]
    reloom.convert(
        source, tmp_path / "out", set={"tie_word_embeddings": True, "scale_decoder_outputs": False}
    )
    assert_computes(tmp_path / "out", loaded(source))


def test_a_head_in_a_file_beside_the_model(hf_folder, tmp_path):
    source = hf_folder("qwen2")
    torch.save({"weights": torch.ones(3)}, source / "optimizer.pt")
    save_file({"v_head.summary.weight": torch.ones(1, 24)}, source / "value_head.safetensors")
    refusal = refusal_of(source, tmp_path / "out")
    assert refusal.accept == ["unread-weights"] and "optimizer" not in str(refusal)
    assert (
        "value_head.safetensors"
        in reloom.convert(source, tmp_path / "out", drop="value_head.safetensors").dropped
    )


@pytest.mark.parametrize("file", ["model-patch.safetensors", "added.safetensors"])
def test_an_index_that_points_to_an_added_file(file, tmp_path):
    model, name = build("qwen2"), "model.layers.0.self_attn.o_proj.weight"
    model.save_pretrained(source := tmp_path / "in", max_shard_size="30kB")
    save_file({name: model.get_parameter(name).data.neg_()}, source / file, {"format": "pt"})
    with editing_json(source / "model.safetensors.index.json") as index:
        index["weight_map"][name] = file
    if file.startswith("added"):  # transformers reads the old copy last, against the index.
        assert not torch.equal(loaded(source).get_parameter(name), model.get_parameter(name))
        assert "does not place in it" in str(refusal_of(source, tmp_path / "out"))
    else:
        reloom.convert(source, tmp_path / "out")
        assert_computes(tmp_path / "out", model)


def test_a_tied_matrix_stored_only_as_the_head_under_a_prefix(tmp_path):
    (model := build("llama-tied")).save_pretrained(source := tmp_path / "in")
    state = {
        f"model.{name}": t.clone() for name, t in model.state_dict().items() if "embed_tokens" not in name
    }
    save_file(state, source / "model.safetensors")
    assert reloom.open(source).architecture.tied
    reloom.convert(source, tmp_path / "out")
    assert_computes(tmp_path / "out", model)


@pytest.mark.parametrize("container", ["dcp", "file"])
def test_picking_the_averaged_weights(container, cohere, tmp_path):
    sets = {
        "model": {name: -tensor for name, tensor in cohere.state_dict().items()},
        "ema": cohere.state_dict(),
    }
    cohere.config.save_pretrained(source := tmp_path / "in")
    if container == "dcp":
        dcp.save(sets, checkpoint_id=source, no_dist=True)
    else:
        torch.save(sets, source := source / "last.ckpt")
    assert refusal_of(source, tmp_path / "out", pick="best").code == "usage"
    reloom.convert(source, tmp_path / "out", pick="ema")
    assert_computes(tmp_path / "out", cohere)
    assert config_of(tmp_path / "out")["model_type"] == "cohere"


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    ["FacebookAI/roberta-base", "facebook/wav2vec2-base-960h", "sentence-transformers/all-mpnet-base-v2"],
)
def test_a_published_model_without_a_table_needs_no_option(name, tmp_path):
    report = reloom.convert(name, tmp_path / "out", dry_run=True)
    assert report.config["model_type"] in transformers.CONFIG_MAPPING and len(report.warnings) <= 2
