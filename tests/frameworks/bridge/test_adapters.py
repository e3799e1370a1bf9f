"""The real peft, and transformers after a merge, compute what Bridge's and ms-swift's own LoRA layers compute."""

import functools

import peft
import pytest
import torch

import reloom
from tests.files import editing_json
from tests.frameworks.bridge.judge import NEWEST, _worker, bridge_imports
from tests.frameworks.bridge.tiny import inputs_for, saved_with_tokenizer
from tests.models import loaded
from tests.peft_adapters.test_merging import EXPERTS, adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
TOLERANCE = 5e-5
LINEARS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LATENT = ["linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj", *LINEARS[1:]]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    @functools.cache
    def folders(family):
        source = saved_with_tokenizer(tmp_path_factory.mktemp(family) / "hf", family)
        bridge_imports(source, source.with_name("megatron"))
        return source, source.with_name("megatron")

    return folders


def computed(function, family, base, adapter, tp=2, ep=1, etp=1, **arguments):
    sizes = {
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    arguments |= {"base": base, "adapter": adapter, "inputs": inputs_for(family), "sizes": sizes}
    job = f"{__package__}.harness.adapters:{function}"
    return _worker(NEWEST).call(job, max(tp, ep * etp), **arguments)[-1][..., :128]


def method(name="lora.LoRA", **settings):
    return {"_target_": f"megatron.bridge.peft.{name}", "dim": 4, "alpha": 7, **settings}


@torch.no_grad()
def error(family, wanted, model, adapter=None):
    model = peft.PeftModel.from_pretrained(loaded(model), adapter) if adapter else loaded(model)
    return (model(**inputs_for(family)).logits - wanted).abs().max()


def assert_exports_and_merges(family, wanted, source, folder):
    assert error(family, wanted, source) > 0.01
    for layout in ("peft", "hf"):
        report = reloom.convert(folder / "run", folder / layout, layout, base=source, check=True)
        assert not [warning for warning in report.warnings if "base's settings" in warning]
    assert error(family, wanted, source, folder / "peft") < TOLERANCE
    assert error(family, wanted, folder / "hf") < TOLERANCE


RUNS = {
    "fused": ("llama", method(), {}),
    "canonical": (
        "llama",
        method("canonical_lora.CanonicalLoRA", target_modules=["linear_q", "linear_v", "linear_fc1_up"]),
        {},
    ),
    "dora": ("llama", method("dora.DoRA"), {"tp": 1}),
    "experts that share": ("qwen3_moe", method(normalize_moe_lora=True), {"ep": 2}),
    "experts that are cut": ("qwen3_moe", method(), {"etp": 2}),
    "each expert, cut": ("qwen3_moe", method(share_expert_adapters=False), {"etp": 2}),
    "each expert and the router": (
        "qwen3_moe",
        method(share_expert_adapters=False, target_modules=[*LINEARS, "router"]),
        {"ep": 2},
    ),
    "latent": ("deepseek_v3", method(target_modules=LATENT, share_expert_adapters=False), {}),
    "interleaved experts": ("gpt_oss", method(share_expert_adapters=False), {}),
    "gated attention": ("qwen3_next", method(target_modules=[*LINEARS, "out_proj"]), {}),
    "before a norm": ("gemma3_text", method(target_modules=["linear_qkv", "linear_fc1"]), {}),
    "hybrid": ("nemotron_h", method(), {}),
    "vision": ("qwen3_vl", method(), {}),
}


@pytest.mark.parametrize("case", RUNS)
def test_what_bridge_saved_exports_and_merges(case, imported, tmp_path):
    family, described, sizes = RUNS[case]
    source, base = imported(family)
    wanted = computed("by_bridge", family, base, tmp_path / "run", peft=described, **sizes)
    assert_exports_and_merges(family, wanted, source, tmp_path)
    if case == "fused":
        reloom.convert(tmp_path / "run", tmp_path / "recorded")  # into the Megatron base that the run names
        assert error(family, wanted, tmp_path / "recorded") < TOLERANCE
        with editing_json(tmp_path / "peft" / "adapter_config.json") as config:  # the control
            config["alpha_pattern"] = {"k_proj": 6}
        assert error(family, wanted, source, tmp_path / "peft") > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "name", "cause"),
    [
        ("llama", "dora.DoRA", "DoRA is not peft's.*TP 2"),
        ("gemma3_text", "lora.LoRA", "linear_proj.* after the norm"),
    ],
)
def test_what_no_weight_can_stand_for_is_refused(family, name, cause, imported, tmp_path):
    source, base = imported(family)
    computed("by_bridge", family, base, tmp_path / "run", peft=method(name))
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.open(tmp_path / "run", base=source)


@pytest.mark.parametrize(
    ("family", "more"),
    [("llama", {"use_rslora": True, "modules_to_save": ["final_layernorm"]}), ("qwen3_moe", {})],
)
def test_what_ms_swift_saved_exports_and_merges(family, more, imported, tmp_path):
    source, base = imported(family)
    args = {"lora_rank": 3, "lora_alpha": 7, "target_regex": r".*\.(linear_\w+|router)", **more}
    wanted = computed(
        "by_ms_swift", family, base, tmp_path / "run", ep=1 + ("moe" in family), args=args, saves=True
    )
    assert_exports_and_merges(family, wanted, source, tmp_path)


ADAPTERS = {
    "llama": {
        "target_modules": ["q_proj", "v_proj", "up_proj", "gate_proj", "down_proj"],
        "layers_to_transform": [0, 2],
    }
    | {"rank_pattern": {"v_proj": 5}},
    "qwen3_moe": {"target_modules": ["k_proj", "o_proj"], "target_parameters": EXPERTS, "r": 4},
}


@pytest.mark.parametrize("who", ["bridge", "ms-swift"])
@pytest.mark.parametrize("family", ADAPTERS)
def test_megatron_computes_what_peft_does(family, who, imported, tmp_path):
    source, base = imported(family)
    wanted, out = adapted(tmp_path, loaded(source), size=0.1, **ADAPTERS[family]), tmp_path / "out"
    options = {"tp": 2} if who == "ms-swift" else {"accept": ["stock-builder"]}  # It is loaded with ETP 1.
    report = reloom.convert(
        tmp_path / "adapter", out, "megatron-lora", base=source, for_=who, check=True, **options
    )
    if who == "bridge":
        got = computed("by_bridge", family, base, out)
    else:
        flags = dict(zip(report.load_flags[::2], report.load_flags[1::2], strict=True))
        args = {name: float(flags[f"--{name}"]) for name in ["lora_alpha"]} | {
            "lora_rank": int(flags["--lora_rank"])
        }
        args["target_regex"] = flags["--target_regex"]
        got = computed("by_ms_swift", family, base, out, args=args, saves=False)
    assert (got - wanted).abs().max() < TOLERANCE
    assert error(family, wanted, source) > 0.01
