"""What Megatron-LM's pretrain scripts, which the wheel lacks, do before their training loop."""

import contextlib
import io
import sys

from megatron.core.enums import ModelType
from megatron.core.models.bert.bert_layer_specs import get_bert_layer_with_transformer_engine_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks
from megatron.training import argument_utils, arguments, global_vars, training
from megatron.training.initialize import initialize_megatron
from megatron.training.models.bert import BertModelConfig

# They come first, so the caller's flags override them.
USERS_FLAGS = """--micro-batch-size 1 --seq-length 8 --tokenizer-type NullTokenizer --vocab-size 8
    --hidden-dropout 0 --attention-dropout 0"""
CPU_FLAGS = "--distributed-backend gloo --no-gradient-accumulation-fusion"


def configure(flags, *, bert=False):
    sys.argv = ["pretrain", *USERS_FLAGS.split(), *flags, *CPU_FLAGS.split()]
    sys.argv += ["--no-persist-layer-norm"] * bert  # the norm in its head would come from Apex
    with contextlib.redirect_stdout(io.StringIO()):  # a line for each of some 900 arguments
        args = arguments.parse_and_validate_args()
    model = argument_utils.model_config_from_args(args, model_config_cls=BertModelConfig if bert else None)
    # These are Triton kernels. The flags that ask for them have been validated by now.
    model.transformer.moe_permute_fusion = False
    model.transformer.apply_rope_fusion &= not args.multi_latent_attention
    return argument_utils.pretrain_cfg_container_from_args(args, model)


def start(flags, *, bert=False):
    """Parses and validates `flags`, and initialises Megatron on this rank."""
    run = configure(flags, bert=bert)
    run.validate()
    global_vars.set_run_config(run)

    def embedding_holders(stages):
        tied = stages[-1:] if run.model.share_embeddings_and_output_weights else []
        return sorted({stages[0], *tied, *get_mtp_ranks(stages, run.model.transformer)})

    initialize_megatron(
        allow_no_cuda=True,
        training=True,
        skip_dependency_compilation=True,
        get_embedding_ranks=embedding_holders,
    )


def set_up(prepare=lambda chunk: None):
    """The model's chunks, the optimizer and its scheduler, loaded from `--load`. `--skip-train` omits the last two.

    `prepare` sees each chunk before it is wrapped and loaded.
    """
    run = global_vars.get_run_config()

    def provide_bert(pre_process, post_process, vp_stage=None, **_):
        chunk = _bert(run.model, pre_process=pre_process, post_process=post_process, vp_stage=vp_stage)
        prepare(chunk)
        return chunk

    def prepare_each(chunks):
        for chunk in chunks:
            prepare(chunk)
        return chunks

    is_bert = isinstance(run.model, BertModelConfig)
    if not is_bert:
        run.model.pre_wrap_hooks.append(prepare_each)
    return training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder,
        provide_bert if is_bert else None,
        checkpointing_context={},
        cfg_container=run,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )


def _bert(config, **place):
    """Megatron has no builder for BERT."""
    return BertModel(
        config=config.transformer,
        num_tokentypes=2 if config.bert_binary_head else 0,
        transformer_layer_spec=config.transformer_layer_spec or get_bert_layer_with_transformer_engine_spec(),
        vocab_size=config.vocab_size,
        max_sequence_length=config.seq_length,
        add_binary_head=config.bert_binary_head,
        share_embeddings_and_output_weights=config.share_embeddings_and_output_weights,
        **place,
    )
