"""What the judge asks of Bridge. Each function runs on every rank."""

import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.bridge.training import checkpointing, model_load_save
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.T5 import T5Model
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.utils import unwrap_model

from tests.frameworks.megatron.harness.checkpoints import Audit, iteration_folder
from tests.frameworks.megatron.harness.forward import run_pipeline, whole_vocabulary

IN_FLOAT32 = {"bf16": False, "fp16": False} | dict.fromkeys(
    ["params_dtype", "autocast_dtype", "pipeline_dtype"], torch.float32
)
UNFUSED = dict.fromkeys(["apply_rope_fusion", "moe_permute_fusion", "gradient_accumulation_fusion"], False)


def import_model(source, out, **options):
    _create_groups()
    if transformers.PreTrainedConfig.get_config_dict(source)[0].get("model_type") == "kimi_k25":
        from tests.frameworks.bridge.harness import kimi_tower  # noqa: F401  It patches Bridge.
    token_dispatcher.hybrid_ep_dispatch = (
        NotImplemented  # DeepSeek-V4's bridge wants this kernel, and never calls it
    )
    AutoBridge.import_ckpt(source, out, trust_remote_code=True, **options)  # of the tests' own folders


@torch.no_grad()
def outputs(checkpoint, hf_config, inputs, lenient, overrides):
    folder, audit = iteration_folder(checkpoint), Audit()
    _create_groups(**{name: size for name, size in overrides.items() if name.endswith("_parallel_size")})
    if not lenient:
        _watch_loading(audit)
    overrides = IN_FLOAT32 | UNFUSED | overrides
    if overrides.get("trust_remote_code"):
        from tests.frameworks.bridge.harness import kimi_tower  # which patches Bridge

        overrides["hf_model_path"] = kimi_tower.published_folder()
    if hf_config:
        chunks = model_load_save.build_and_load_model(str(folder), _configuration(hf_config, overrides))
    else:
        chunks = model_load_save.load_megatron_model(str(folder), mp_overrides=overrides)
    if not lenient:
        audit.check(folder)
    [model] = unwrap_model(chunks)
    if isinstance(model, T5Model):  # with no padding, its layers need no masks
        tokens = inputs["input_ids"]
        return {"logits": whole_vocabulary(model.eval()(tokens, tokens[:, :7], None, None, None))}
    if hasattr(model, "vision"):  # Inkling's takes each patch as two frames, and transformers' as their mean.
        inputs = inputs | {"pixel_values": torch.stack([inputs["pixel_values"]] * 2, 1)}
    elif not (hasattr(model, "language_model") or hasattr(model, "vision_tower")):
        return run_pipeline([model], inputs)
    # transformers wants to be told where the images are and how long the sounds; Bridge goes by their tokens.
    told = ("token_type_ids", "input_features_mask")
    logits = model.eval()(**{name: x for name, x in inputs.items() if not name.endswith(told)})
    logits = whole_vocabulary(logits[0] if isinstance(logits, tuple) else logits)
    return {"logits": logits.reshape(*inputs["input_ids"].shape, -1)}  # GLM-5.3 packs the rows into one.


def _create_groups(**sizes):
    """Bridge seeds the model-parallel generators only where it finds CUDA."""
    parallel_state.initialize_model_parallel(**sizes)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _watch_loading(audit):
    load = checkpointing._load_model_weights_from_checkpoint

    def watched(path, chunks, **options):
        for chunk in unwrap_model(chunks):
            audit.watch(chunk)
        return load(path, chunks, **options)

    checkpointing._load_model_weights_from_checkpoint = watched


def _configuration(hf_config, overrides):
    """A model config or a provider, whichever `import_ckpt` would use for this family."""
    bridge = AutoBridge.from_hf_config(transformers.AutoConfig.from_pretrained(hf_config))
    if getattr(bridge._model_bridge, "USE_MODEL_CONFIG_FOR_CONVERSION", False):
        configuration = bridge.get_model_config()
    else:
        configuration = bridge.to_megatron_provider(load_weights=False)
    for name, value in overrides.items():
        setattr(configuration, name, value)
    return configuration
