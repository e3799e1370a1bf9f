"""Builds and loads a model in megatron-core 0.16.1, whose wheel has no builder and no `load_checkpoint`."""

import dataclasses
import inspect
import pkgutil

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from .checkpoints import RANK_FILE, Audit, is_torch_dist, iteration_folder
from .forward import run_pipeline
from .weights import sharded_state


def outputs(checkpoint, flags, inputs, lenient, settings):
    """GPT only, and without virtual stages."""
    assert not settings["virtual_pipeline_model_parallel_size"], "the older judge has no virtual stages"
    folder, audit = iteration_folder(checkpoint), Audit()
    _mend()
    model = _model(settings | {"moe_grouped_gemm": "--moe-grouped-gemm" in flags})  # not yet the default
    if not lenient:
        audit.watch(model)
    if is_torch_dist(folder):
        state = dist_checkpointing.load({"model": sharded_state(model)}, str(folder))
    else:
        state = torch.load(folder / _rank_name(model.config) / RANK_FILE, "cpu")
    model.load_state_dict(state["model"], strict=False)
    if not lenient:
        audit.check(folder)
    return run_pipeline([model], inputs)


def _mend():
    """No release builds latent attention with the local spec. The golden checkpoints of it were saved like this."""
    construct = DotProductAttention.__init__

    def with_head_sizes(self, *args, k_channels=None, v_channels=None, **kwargs):
        construct(self, *args, **kwargs)
        if v_channels is not None:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = with_head_sizes
    multi_latent_attention.HAVE_TE = False
    moe_utils.te_general_gemm = None  # left undefined without Transformer Engine


def _model(settings):
    kind = MLATransformerConfig if settings["multi_latent_attention"] else TransformerConfig
    names = {field.name for field in dataclasses.fields(kind)} & settings.keys()
    config = kind(
        **{name: settings[name] for name in names},
        activation_func=pkgutil.resolve_name(settings["activation"]),
        pipeline_dtype=torch.float32,
    )
    vars(config).update({name: value for name, value in settings.items() if name.startswith("yarn_")})
    _create_groups(config, settings["share_embeddings_and_output_weights"])
    engine = config.transformer_impl != "local"
    block = gpt_layer_specs.get_gpt_decoder_block_spec(config, engine, config.normalization)
    layer = gpt_layer_specs.get_gpt_decoder_layer_specs(config, engine, config.normalization)[-1]
    options = inspect.signature(GPTModel).parameters
    return GPTModel(
        config,
        block if config.num_moe_experts else layer,
        mtp_block_spec=config.mtp_num_layers
        and gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, engine),
        max_sequence_length=settings["seq_length"],
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        **{name: settings[name] for name in options if settings.get(name) is not None},
    )


def _create_groups(config, tied):
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        get_embedding_ranks=lambda ranks: sorted(
            {ranks[0], *ranks[-1:] * tied, *get_mtp_ranks(ranks, config)}
        ),
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def _rank_name(config):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if config.pipeline_model_parallel_size > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if config.expert_model_parallel_size > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return name
