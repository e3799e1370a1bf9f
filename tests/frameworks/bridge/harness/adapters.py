"""Bridge's and ms-swift's own LoRA layers on a model that Bridge built. Each function runs on every rank."""

import argparse
import importlib
import sys
import types
from pathlib import Path

import torch
import yaml
from megatron.bridge.peft.utils import load_peft_adapter_checkpoint
from megatron.bridge.training import model_load_save
from megatron.bridge.utils.instantiate_utils import instantiate
from megatron.core import dist_checkpointing
from megatron.core.utils import unwrap_model

from tests.frameworks.bridge.harness import absent, jobs
from tests.frameworks.megatron.harness.checkpoints import iteration_folder
from tests.frameworks.megatron.harness.forward import run_pipeline, whole_vocabulary


def _base(checkpoint, sizes):
    jobs._create_groups(**sizes)
    overrides = jobs.IN_FLOAT32 | jobs.UNFUSED | sizes
    return model_load_save.load_megatron_model(str(iteration_folder(checkpoint)), mp_overrides=overrides)


def _randomise(model):
    """Every rank gets other values, and replicas then get the saved ones by loading."""
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)


def _logits(model, inputs):
    if not hasattr(model, "language_model"):
        return run_pipeline([model], inputs)["logits"]
    logits = model.eval()(**{name: x for name, x in inputs.items() if not name.endswith("token_type_ids")})
    return whole_vocabulary(logits[0] if isinstance(logits, tuple) else logits)


@torch.no_grad()
def by_bridge(base, adapter, inputs, sizes, peft=None):
    """With `peft`, a random adapter is saved first. Otherwise the adapter's run_config.yaml describes it."""
    described = peft or yaml.safe_load((iteration_folder(adapter) / "run_config.yaml").read_text())["peft"]
    method = instantiate(described)
    chunks = method(_base(base, sizes), training=True)
    [model] = unwrap_model(chunks)
    method.set_params_to_save(chunks)
    if peft:
        _randomise(model)
        container = model_load_save.ConfigContainer

        def with_peft(**sections):
            sections["checkpoint"].pretrained_checkpoint = str(base)
            return container(**sections, peft=method)

        model_load_save.ConfigContainer = with_peft
        model_load_save.save_megatron_model(chunks, adapter)
    load_peft_adapter_checkpoint([model], iteration_folder(adapter), method)
    return _logits(model, inputs)


@torch.no_grad()
def by_ms_swift(base, adapter, inputs, sizes, args, saves):
    """Saves and loads the keys that ms-swift's `_filter_adapter_state_dict` keeps."""
    tuners = Path(sys.prefix, "tuners")
    sys.path.append(str(tuners))
    # The package's own __init__ patches Megatron for GPUs.
    sys.modules["mcore_bridge"] = types.ModuleType("mcore_bridge")
    sys.modules["mcore_bridge"].__path__ = [str(tuners / "mcore_bridge")]
    absent.ABSENT += ("modelscope",)
    importlib.import_module("mcore_bridge.tuners")
    importlib.import_module("mcore_bridge.patcher")._patch_TEGroupedLinear()
    peft = importlib.import_module("peft")

    [model] = unwrap_model(_base(base, sizes))
    for name, module in model.named_modules():  # as ms-swift marks them when it builds a model
        if ".experts.linear_fc" in name:
            module.is_expert = True
    settings = {"use_rslora": args.get("use_rslora", False), "modules_to_save": args.get("modules_to_save")}
    config = peft.LoraConfig(
        r=args["lora_rank"], lora_alpha=args["lora_alpha"], target_modules=args["target_regex"], **settings
    )
    peft.LoraModel(model, config, "default")

    def state():
        marks = (".lora_A.default.", ".lora_B.default.", ".modules_to_save.default.")
        return {"model": {k: v for k, v in model.sharded_state_dict().items() if any(m in k for m in marks)}}

    folder = adapter / "iter_0000001"
    if saves:
        _randomise(model)
        folder.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(state() | {"args": argparse.Namespace(**args, **sizes)}, str(folder))
    model.load_state_dict(dist_checkpointing.load(state(), str(folder))["model"], strict=False)
    return _logits(model, inputs)
