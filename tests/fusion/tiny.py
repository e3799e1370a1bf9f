"""Tiny random models of every type, inputs for them, and the comparison with their stock selves."""

import copy

import pytest
import torch
import transformers
from torch import nn

import reloom
from reloom.kernels import fast_linear
from reloom.native.library import instruction_sets

HAS_KERNELS = bool(instruction_sets())
HAS_ONEDNN = fast_linear._onednn_works(torch.float32)
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="the native kernels are not built")
WIDTH, WIDE, HEADS, LAYERS, VOCABULARY, LENGTH = 48, 56, 2, 3, 90, 13
# Right padding, none, left padding, holes, a repeated length and a single token.
MASK = torch.tensor(
    [
        [int(digit) for digit in row]
        for row in (
            *("1111111000000", "1111111111111", "0000111111111"),
            *("1100111010110", "1111111000000", "1000000000000"),
        )
    ]
)
BATCH = len(MASK)

_SIZES = {
    WIDTH: "hidden_size d_model dim n_embd word_embed_proj_dim decoder_hidden_size encoder_hidden_size",
    WIDE: "intermediate_size hidden_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner ffn_dim",
    HEADS: "num_attention_heads n_heads n_head num_heads encoder_attention_heads decoder_attention_heads"
    " num_encoder_attention_heads num_decoder_attention_heads",
    LAYERS: "num_hidden_layers n_layers n_layer num_layers encoder_layers decoder_layers num_encoder_layers"
    " num_decoder_layers",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size shape_vocab_size"
    " pronunciation_vocab_size",
    64: "max_position_embeddings n_positions",
    16: "image_size",
    4: "patch_size",
}
_COMMON = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}
_SPEECH = {
    "conv_dim": (8, 8),
    "conv_kernel": (4, 3),
    "conv_stride": (2, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_OWN = {
    "albert": {"embedding_size": 20, "num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2},
    "codegen": {"rotary_dim": 4, "n_head": 4},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["c2p", "p2c"],
        "position_buckets": 8,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "pooler_hidden_size": WIDTH,
    },
    "dinov2": {"mlp_ratio": 2, "drop_path_rate": 0.1},
    "electra": {"embedding_size": 20},
    "eurobert": _GROUPED | {"mask_token_id": 3},
    "gemma3_text": _GROUPED | _WINDOWED | {"query_pre_attn_scalar": 11},
    "gpt_neo": {"attention_types": [[["global", "local", "local"], 1]], "window_size": 4},
    "gptj": {"rotary_dim": 4},
    "hubert": _SPEECH,
    "llama": _GROUPED,
    "modernbert": {
        "local_attention": 10,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "prophetnet": {"pad_token_id": 0},  # its cached decoding works with no other
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "rembert": {"input_embedding_size": 20},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "roformer": {"embedding_size": 20},
    "t5": {"d_kv": 10, "decoder_start_token_id": 2},
    "wav2vec2": _SPEECH,
    "whisper": {
        "num_mel_bins": 8,
        "max_source_positions": LENGTH,
        "suppress_tokens": None,
        "begin_suppress_tokens": None,
    },
    "yolos": {"image_size": [16, 16], "num_detection_tokens": 3},
}


def config_of(model_type, **settings):
    kind = model_type if isinstance(model_type, type) else transformers.CONFIG_MAPPING[model_type]
    fields = vars(kind())
    common = {name: value for name, value in (_COMMON | _TOKENS).items() if name in fields}
    return kind(**common | _OWN.get(model_type, {}) | settings)


def randomised(model):
    """Fresh norms are the identity and fresh biases are zero, which would hide a mix-up of either."""
    with torch.no_grad():
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                if "Norm" in type(module).__name__ or parameter.dim() == 1:
                    parameter.add_(0.2 * torch.randn_like(parameter))
                elif isinstance(module, nn.Linear | transformers.Conv1D):
                    parameter.normal_(std=WIDTH**-0.5)
                elif parameter.requires_grad:
                    parameter.normal_(std=0.5)
    return model.eval()


def tiny(model_type="bert", head="", attention=None, **settings):
    torch.manual_seed(0)
    loader = getattr(transformers, f"AutoModel{head}")
    return randomised(loader.from_config(config_of(model_type, **settings), attn_implementation=attention))


def pair(*arguments, skip_padding=None, **settings):
    """A stock model and its fused copy."""
    stock = tiny(*arguments, **settings)
    return stock, reloom.fuse(copy.deepcopy(stock), skip_padding=skip_padding)


def text(mask=MASK):
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids.masked_fill(mask == 0, 1), "attention_mask": mask}


def run(model, *args, **inputs):
    torch.manual_seed(2)  # vit_mae and vilt draw patches at random
    with torch.no_grad():
        return model(*args, **inputs)


def assert_same(found, wanted, mask=None):
    """Compares every position, or those in `mask`, within the bound that the documentation promises."""
    assert found.shape == wanted.shape
    if mask is not None:
        found, wanted = found[mask.bool()], wanted[mask.bool()]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def assert_agree(stock, fused, mask=MASK, real_only=False, **inputs):
    inputs = text(mask) | inputs
    assert_same(run(fused, **inputs)[0], run(stock, **inputs)[0], mask if real_only else None)
