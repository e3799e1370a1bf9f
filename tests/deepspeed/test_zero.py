"""ZeRO checkpoints: the golden ones, and others that differ from them in one way each."""

import shutil

import pytest
import torch

import reloom
from reloom import ReloomError
from reloom.storage.local import LocalFiles
from tests.deepspeed.cases import MODEL_FILE, TOLERANCE, cases, checkpoint, copy_of, editing, error_of
from tests.deepspeed.zero import model_name, optimizer_name, save_zero
from tests.files import assert_same_tensors, tensors_in
from tests.models import DECODER, build, first_output, loaded, randomised

FROZEN = ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"]


@pytest.fixture(scope="module")
def llama():
    return build("llama-tied", num_hidden_layers=2)


@pytest.fixture
def saving(llama, tmp_path):
    def save(stage, ranks=3, model=llama, **options):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(tmp_path / "run")
        return save_zero(tmp_path / "run", model, stage, ranks, **options)

    return save


def assert_reads_as(tag, model, **options):
    out = tag.parent.with_name("out")
    report = reloom.convert(tag.parent, out, **options)
    assert_same_tensors(loaded(out).state_dict(), model.state_dict())
    return report


@pytest.mark.parametrize("case", cases("deepspeed-zero*"))
def test_golden_outputs(case, tmp_path):
    report = reloom.convert(checkpoint(case), tmp_path / "out")
    assert (report.source_layout, report.warnings) == ("deepspeed-zero", [])
    assert error_of(tmp_path / "out", case) < TOLERANCE


def test_without_optimizer_files_the_modules_weights_are_read_with_a_warning(tmp_path):
    case = "deepspeed-zero1-bf16-aligned"
    run = copy_of(case, tmp_path)
    for file in run.glob("*/*optim_states.pt"):
        file.unlink()
    assert "master weights" in reloom.convert(run, tmp_path / "out").warnings[0]
    assert TOLERANCE < error_of(tmp_path / "out", case) < 0.2  # those of bfloat16


@pytest.mark.parametrize("ranks", [1, 3, 13])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_tied_and_frozen_parameters_on_any_number_of_ranks(stage, ranks, saving, llama):
    assert_reads_as(saving(stage, ranks, frozen=FROZEN), llama)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_with_no_table_keeps_its_names_and_buffers(stage, saving):
    model = randomised("ResNetForImageClassification", embedding_size=5, hidden_sizes=[12], depths=[1])
    tag = saving(stage, model=model)
    assert reloom.open(tag).architecture is None
    reloom.convert(tag, tag.with_name("out"))
    assert_same_tensors(tensors_in(tag.with_name("out")), model.state_dict())


def test_a_tied_model_with_no_table(saving):
    model = randomised("CohereForCausalLM", **DECODER, head_dim=8)
    assert_reads_as(saving(3, model=model), model)


def test_live_experts(saving):
    model = build("mixtral", num_hidden_layers=1)
    assert_reads_as(saving(3, 5, model=model), model)


def test_straight_on_to_megatron(saving, llama, tmp_path):
    reloom.convert(saving(3), tmp_path / "megatron", "megatron-legacy", tp=2)
    reloom.convert(tmp_path / "megatron", tmp_path / "out")
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(llama))


def test_an_engine_without_zero(llama, saving):
    tag = saving(1, 1)
    (tag / optimizer_name(0)).unlink()
    torch.save({"module": llama.state_dict(), "param_shapes": None}, tag / MODEL_FILE)
    assert assert_reads_as(tag, llama).warnings == []


@pytest.mark.parametrize("stage", [2, 3])
def test_adam_moments_are_never_read(stage, saving, tmp_path, monkeypatch):
    tag, read_ranges, moments = saving(stage, 1), LocalFiles.read_ranges, []

    def spy(self, path, ranges):
        ranges = list(ranges)
        read_ranges(self, path, ranges)
        # Headers are read through a buffer, which takes in a little of what follows them.
        moments.extend(bytes(data).count(torch.tensor(7.0).numpy().tobytes()) for _, data in ranges)

    monkeypatch.setattr(LocalFiles, "read_ranges", spy)
    report = reloom.convert(tag, tmp_path / "out")
    reloom.diff(tag, tmp_path / "out")
    assert moments and sum(moments) < report.parameters / 2


def as_in_2021(tag, one_map):
    """param_shapes in the optimizer files, and nothing about tied or frozen parameters."""
    for file in tag.glob("*model_states.pt"):
        with editing(file) as header:
            shapes = header["param_shapes"]
            for key in header.keys() - {"module", "buffer_names"}:
                del header[key]
    for file in tag.glob("*optim_states.pt"):
        with editing(file) as content:
            content["param_shapes"] = shapes[0] | shapes[1] if one_map else shapes


@pytest.mark.parametrize(("stage", "trim"), [(2, True), (2, False), (3, True)])
@pytest.mark.parametrize("one_map", [True, False])
def test_older_key_layouts(stage, trim, one_map, saving, llama):
    tag = saving(stage, 7, trim=trim)
    as_in_2021(tag, one_map)
    for file in tag.glob(MODEL_FILE):  # so that the tied head cannot come from the module
        with editing(file) as header:
            header["module"]["lm_head.weight"].nextafter_(torch.tensor(9.0))
    assert_reads_as(tag, llama)


def test_refuses_an_old_map_whose_groups_cannot_be_told_apart(saving):
    tag = saving(2, 47, trim=False)
    as_in_2021(tag, one_map=True)
    with pytest.raises(ReloomError, match="ends one group or starts the next"):
        reloom.open(tag)


def test_refuses_old_stage_3_parameters_without_values(saving):
    tag = saving(3, frozen=FROZEN)
    as_in_2021(tag, one_map=False)
    with pytest.raises(ReloomError, match=r"lacks 2 .*up_proj"):
        reloom.open(tag)


def test_refuses_to_guess_ties_without_a_table(saving):
    model = randomised("CohereForCausalLM", **DECODER, head_dim=8)
    tag = saving(3, model=model)
    as_in_2021(tag, one_map=False)
    with pytest.raises(ReloomError, match=r"names lm_head\.weight, but holds no values"):
        reloom.open(tag)
    assert_reads_as(tag, model, drop=["lm_head.weight"])


def test_a_flipped_byte_of_a_master_weight_is_found(saving, llama, tmp_path):
    tag = saving(3)
    data = bytearray((tag / optimizer_name(0)).read_bytes())
    data[data.index(llama.lm_head.weight[0].detach().numpy().tobytes())] ^= 1
    (tag / optimizer_name(0)).write_bytes(data)
    with pytest.raises(ReloomError, match=f"{optimizer_name(0)}.* is damaged"):
        reloom.convert(tag, tmp_path / "out", check=True)


def touch(name):
    return lambda tag: (tag / name).write_bytes(b"")


def remove(*patterns):
    return lambda tag: [file.unlink() for pattern in patterns for file in tag.glob(pattern)]


def in_header(**changes):
    def change(tag):
        with editing(min(tag.glob("*model_states.pt"))) as header:
            header |= {
                key: value(header[key]) if callable(value) else value for key, value in changes.items()
            }

    return change


def in_optimizer(rank=0, **changes):
    def change(tag):
        with editing(tag / optimizer_name(rank)) as content:
            state = content["optimizer_state_dict"]
            state |= {key: value(state[key]) if callable(value) else value for key, value in changes.items()}

    return change


def in_second_model_file(fragments):
    def change(tag):
        with editing(tag / model_name(1)) as header:
            header["frozen_param_fragments"] = fragments(header["frozen_param_fragments"])

    return change


def shortened(groups):
    return [groups[0][:-1], groups[1]]


def with_norm_shape(shape):
    return lambda groups: [groups[0], groups[1] | {"model.layers.0.input_layernorm.weight": shape}]


REFUSALS = {
    "tensor parallel": (2, touch("mp_rank_01_model_states.pt"), "a tensor-parallel"),
    "tensor parallel, one rank left": (2, in_header(mp_world_size=2), "a tensor-parallel"),
    "pipeline parallel": (1, touch("layer_01-model_00-model_states.pt"), "a pipeline-parallel"),
    "expert parallel": (2, touch("layer_0_expert_3_mp_rank_00_model_states.pt"), "an expert-parallel"),
    "automatic expert parallel": (3, in_header(ds_autoep_layers=[{}]), "an expert-parallel"),
    "expert groups": (2, in_optimizer(partition_count=[3, 1]), "an expert-parallel"),
    "universal": (2, lambda tag: (tag / "zero").mkdir(), "fp32.pt"),
    "middle rank missing": (2, remove(optimizer_name(1)), f"lacks {optimizer_name(1)}"),
    "last rank missing": (3, remove(optimizer_name(2)), "one of 3 partitions, but .* has 2"),
    "no optimizer files": (3, remove("*optim*"), "in stage 3 hold the weights"),
    "no model file": (2, remove(MODEL_FILE), f"lacks {MODEL_FILE}"),
    "frozen rank missing": (3, remove(model_name(2)), "frozen weights lie in 3"),
    "frozen share missing": (3, in_second_model_file(lambda held: None), "lacks its share"),
    "frozen dtypes": (
        3,
        in_second_model_file(lambda held: {n: t.half() for n, t in held.items()}),
        "two dtypes",
    ),
    "two precisions": (2, touch(f"bf16_{optimizer_name(0)}"), "mixes two saves"),
    "two model files": (3, touch(MODEL_FILE), "mixes two saves"),
    "model file of another stage": (
        2,
        lambda tag: (tag / MODEL_FILE).rename(tag / model_name(0)),
        "not of stage 2",
    ),
    "stages differ": (2, in_optimizer(1, zero_stage=1), "not of one save"),
    "unknown stage": (2, in_optimizer(zero_stage=4), "not of ZeRO stage"),
    "first ZeRO 1": (1, in_optimizer(local_sub_partitions_of_fp32_groups=[]), "sub-partitions"),
    "no optimizer state": (2, lambda tag: torch.save([], tag / optimizer_name(1)), "no optimizer_state_dict"),
    "no partition count": (2, in_optimizer(partition_count="3"), "no partition_count"),
    "groups not flat": (3, in_optimizer(fp32_flat_groups=[torch.zeros(2, 2)]), "not a list of at most"),
    "group dtypes": (3, in_optimizer(fp32_flat_groups=lambda g: [g[0], g[1].half()]), "several dtypes"),
    "short partition": (2, in_optimizer(single_partition_of_fp32_groups=shortened), "whose parameters take"),
    "short share": (3, in_optimizer(1, fp32_flat_groups=shortened), "its share of the parameters"),
    "unlisted parameter": (2, in_header(param_shapes=lambda g: [g[0], {}]), "whose parameters take"),
    "huge shape": (3, in_header(param_shapes=with_norm_shape((1 << 40,))), "its share of the parameters"),
    "negative shape": (2, in_header(param_shapes=with_norm_shape((-24,))), "not a list of at most 8 sizes"),
    "two shapes": (2, in_header(param_shapes=with_norm_shape((4, 6))), "two shapes"),
    "group missing": (2, in_header(param_shapes=lambda groups: groups[:1]), "param_shapes lists 1"),
    "name twice": (3, in_header(param_shapes=lambda groups: groups * 2), "twice"),
    "no shapes": (3, in_header(param_shapes=None), "no param_shapes"),
    "paddings": (1, in_optimizer(param_alignment_paddings=[[0], [0]]), "paddings does not fit"),
    "aliases": (3, in_header(shared_params={"lm_head.weight": 3}), "not a map from names"),
    "no module": (2, in_header(module=None), "no state dict under 'module'"),
    "no config": (3, remove("../config.json"), "DeepSpeed saves none"),
    "stale tracker": (3, lambda tag: tag.rename(tag.with_name("other")), "names 'global_step7'.*: other"),
    "tracker leads out": (
        3,
        lambda tag: tag.with_name("latest").write_text("../run/global_step7"),
        "no checkpoint",
    ),
    "two tags, no tracker": (
        2,
        lambda tag: (shutil.copytree(tag, tag.with_name("global_step8")), tag.with_name("latest").unlink()),
        "global_step7, global_step8",
    ),
}


@pytest.mark.parametrize("fault", REFUSALS)
def test_refuses(fault, saving):
    stage, damage, message = REFUSALS[fault]
    tag = saving(stage, frozen=FROZEN)
    damage(tag)
    with pytest.raises(ReloomError, match=message):
        reloom.open(tag.parent)


def test_is_not_written(hf_folder, tmp_path):
    with pytest.raises(ReloomError, match="does not write"):
        reloom.convert(hf_folder("gpt2"), tmp_path / "out", "deepspeed-zero")


def test_a_trainers_folder_whose_partitions_were_deleted_is_hugging_faces(hf_folder, tmp_path):
    folder = hf_folder("gpt2")
    (folder / "latest").write_text("global_step500")
    assert reloom.convert(folder, tmp_path / "out", dry_run=True).source_layout == "hf"
