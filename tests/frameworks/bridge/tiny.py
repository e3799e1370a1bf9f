"""Tiny transformers models of the families that Bridge is tried on, each with a tokenizer."""

import tokenizers
import torch
import transformers

from tests.models import DECODER, RECIPES, YARN, randomised, token_ids

IMAGE, IMAGE_START, IMAGE_END, VIDEO = 124, 125, 126, 127

_TEXT = DECODER | {"vocab_size": 128, "hidden_size": 32}
_HEADS = _TEXT | {"head_dim": 12}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
# Whatever the config says, Bridge gives an epsilon of 1e-5 to the norms after Gemma's attention and MLP.
_GEMMA = _HEADS | {"sliding_window": 5, "query_pre_attn_scalar": 12, "rms_norm_eps": 1e-5}
_GEMMA3 = {k: v for k, v in _GEMMA.items() if k != "rope_theta"} | {"num_hidden_layers": 6}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": IMAGE_START,
    "vision_end_token_id": IMAGE_END,
}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 28, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 2}
_WIDE_HEADS = {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}


def _sections(*sizes, **settings):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e3, "mrope_section": [*sizes], **settings}
    }


# Bridge fixes gpt-oss's YaRN, Qwen2.5-VL's rotary sections and Gemma 3's 64 x 64 patches, and so do these.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _HEADS),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _HEADS | _EXPERTS),
    "gpt_oss": (
        "GptOssForCausalLM",
        _HEADS
        | {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "sliding_window": 5,
            "max_position_embeddings": 131072,
        }
        | {"rope_scaling": YARN | {"factor": 32.0, "truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _HEADS
        | _EXPERTS
        | {"head_dim": 16, "shared_expert_intermediate_size": 28, "linear_conv_kernel_dim": 3}
        | {"linear_key_head_dim": 6, "linear_value_head_dim": 10}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        RECIPES["deepseek_v3"][1]
        | {"vocab_size": 128, "num_nextn_predict_layers": 0, "max_position_embeddings": 16384}
        | {
            "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
        },
    ),
    "olmoe": (
        "OlmoeForCausalLM",
        _TEXT | {"num_experts": 6, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    ),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA3),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {k: v for k, v in _HEADS.items() if k not in ("num_hidden_layers", "rms_norm_eps", "rope_theta")}
        | {"hybrid_override_pattern": "M-M*ME", "mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 4}
        | {"ssm_state_size": 5, "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
        | {"moe_shared_expert_intermediate_size": 28, "chunk_size": 4},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        _QWEN_TOKENS
        | {"text_config": _TEXT | _WIDE_HEADS | _sections(16, 24, 24)}
        | {
            "vision_config": _QWEN_TOWER
            | {"out_hidden_size": 256, "window_size": 8, "fullatt_block_indexes": [1]}
        },
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        _QWEN_TOKENS
        | {"text_config": _HEADS | _sections(2, 2, 2, mrope_interleaved=True)}
        | {"vision_config": _QWEN_TOWER | {"num_position_embeddings": 9, "deepstack_visual_indexes": [0]}},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        # Bridge applies the window within an image and transformers does not, so an image must fit in it.
        {"text_config": _GEMMA3 | {"max_position_embeddings": 512, "sliding_window": 257}}
        | {"mm_tokens_per_image": 256}
        | {"image_token_index": IMAGE, "boi_token_index": IMAGE_START, "eoi_token_index": IMAGE_END}
        | {
            "vision_config": {"hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 2}
            | {"num_attention_heads": 2, "image_size": 64, "patch_size": 1, "vision_use_head": False}
        },
    ),
}


def saved_with_tokenizer(folder, family):
    class_name, settings = FAMILIES[family]
    model = randomised(class_name, **settings)
    _tame(model)
    for parameter in model.parameters():  # Bridge stores some families in bfloat16, whatever their dtype
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(128)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2"
    )
    tokenizer.save_pretrained(folder)
    return folder


def _tame(model):
    """Keeps activations near one, or float32's rounding would grow past the tolerance."""
    for module in model.modules():
        if type(module).__name__ in ("Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3NextRMSNorm"):  # zero-centred
            module.weight.data -= 1
        elif isinstance(module, torch.nn.Linear) and module.in_features > 100:
            module.weight.data /= 4


def inputs_for(family):
    """For a vision model, each row has an image."""
    tokens, generator = token_ids(), torch.Generator().manual_seed(2)
    if "vision_config" not in FAMILIES[family][1]:
        return {"input_ids": tokens}
    image = torch.tensor([[IMAGE_START, *[IMAGE] * (256 if family == "gemma3" else 4), IMAGE_END]] * 2)
    tokens = torch.cat([tokens[:, :2], image, tokens[:, 8:]], 1)
    is_image = (tokens == IMAGE).long()
    if family == "gemma3":
        pixels = torch.randn(2, 3, 64, 64, generator=generator)
        return {"input_ids": tokens, "pixel_values": pixels, "token_type_ids": is_image}
    patches, grid = torch.randn(32, 24, generator=generator), torch.tensor([[1, 4, 4]] * 2)
    return {
        "input_ids": tokens,
        "pixel_values": patches,
        "image_grid_thw": grid,
        "mm_token_type_ids": is_image,
    }
