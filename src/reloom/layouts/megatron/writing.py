"""What both Megatron formats write: checked `args`, and the model's tensors with the vocabulary padded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from reloom.containers.inert import Global, Object
from reloom.errors import ReloomError, some
from reloom.layouts.base import Options
from reloom.layouts.megatron.placement.sharding import Sharding, sharding_for
from reloom.layouts.megatron.providers import PROVIDER, provider_of
from reloom.layouts.megatron.providers.base import Provider
from reloom.layouts.megatron.settings.args import CENTRED, args_for, structure_of, tables_for
from reloom.layouts.megatron.settings.caveats import judge_entry, judge_flags, lacks_query_rank
from reloom.layouts.megatron.settings.consumers import CONSUMERS, Consumer
from reloom.layouts.megatron.settings.flags import flags_for
from reloom.layouts.megatron.settings.training import training_args
from reloom.layouts.megatron.tables.base import Cut
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.differences import describe_losses, differences
from reloom.model.family import TEXT_CONFIG
from reloom.model.model import Model
from reloom.model.offsets import norm_scales
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, TOKEN_TYPES, VOCABULARY_ROLES, WORDS, part_of
from reloom.model.structure import Structure
from reloom.model.vision_settings import section
from reloom.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32
from reloom.tensor.lazy import Tensor, Zeros

_IMPLS = ("transformer_engine", "local")
_DEFAULT_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class Target:
    """A model that Megatron can express, and the form that it is to be written in."""

    model: Model
    structure: Structure  # of the stored tensors
    tensors: Mapping[str, Tensor]  # by role, as stored: the vocabulary padded
    sharding: Sharding
    is_local: bool
    consumer: Consumer
    args: dict[str, Any]  # those that have a flag

    @property
    def flags(self) -> list[str]:
        # With any flags, Megatron-LM would build another model.
        if PROVIDER in self.args or (self.consumer.has_run_config and lacks_query_rank(self.structure)):
            return []
        # --finetune skips the comparison with a tokenizer that the checkpoint cannot know.
        return [*flags_for(self.args), *self._ungrouping, "--finetune"]

    @property
    def _ungrouping(self) -> list[str]:
        """From 0.21 on, experts are grouped unless this says otherwise. torch_dist has the same keys for both."""
        has_own_names = (
            self.structure.has(Experts) and self.args["ckpt_format"] == "torch" and not self.is_local
        )
        return ["--no-moe-grouped-gemm"] if has_own_names and not self.args["moe_grouped_gemm"] else []

    def header(self, **more: int) -> dict[str, Any]:
        """Gives what a checkpoint holds beside its weights. Megatron compares these args, and fails if one is
        absent."""
        args = self.args | {
            **more,
            **({} if self.consumer.iteration is None else {"no_save_optim": True, "no_save_rng": True}),
            "vocab_size": self.model.described("megatron")["vocab_size"],
            "params_dtype": Global("torch", (self.model.dtype or FLOAT32).name),
            "add_position_embedding": True,
            "data_parallel_random_init": False,
            "tokenizer_type": None,
            "vocab_file": None,
        }
        namespace = Object(Global("argparse", "Namespace"), state=args, is_instance=True)
        header = {"args": namespace, "checkpoint_version": 3.0, "iteration": self.consumer.iteration or 0}
        if provider_of(
            args
        ).numbers_layers:  # by which Megatron's loader asks for the tower's layers one by one
            header["content_metadata"] = {"non_homogeneous_layers": True}
        return header


def centred_norms(model: Model, options: Options) -> frozenset[str]:
    """One flag centres all of a model's norms, and the local spec cannot run it."""
    return norm_scales(model) if model.centred and options.impl != "local" else frozenset()


def prepare(
    model: Model, options: Options, remarks: Remarks, ckpt_format: str, resumes: bool = False
) -> Target:
    impl = options.impl or _IMPLS[0]
    model = _with_megatron_heads(model, remarks)
    structure = _expressible(model)
    if impl == "local" and (kinds := [t.block.__name__ for t in tables_for(structure) if t.needs_engine]):
        raise ReloomError(
            f"Megatron builds {some(kinds)} from Transformer Engine only. Leave out --impl local."
        )
    args = args_for(structure)
    default = "megatron-lm"
    if PROVIDER in args:
        default = _only_for_bridge(structure, args, options, remarks, ckpt_format)
    elif lacks_query_rank(structure) and ckpt_format == "torch_dist" and impl != "local" and not options.for_:
        default = "bridge"
        remarks.note(
            "Megatron-LM 0.21 has no stock spec for latent attention without a query rank. "
            "Megatron-Bridge has, so the output is written for it."
        )
    consumer = CONSUMERS[options.for_ or default]
    if not consumer.reads_rank_files and (ckpt_format != "torch_dist" or structure.kind == "encoder"):
        raise ReloomError(f"--for {options.for_} needs a decoder, written with --to megatron.", code="usage")
    if "sequence_head" in structure.parts:
        _require_value_head(model, consumer, remarks)
    if "--etp" in provider_of(args).lacks:  # Otherwise it would follow --tp.
        options = replace(options, etp=options.etp or 1)
    sharding = sharding_for(structure, options)
    _require_buildable(structure, provider_of(args), sharding)
    multiple = options.pad_vocab_multiple or _DEFAULT_VOCAB_MULTIPLE
    rows = structure["vocab_size"] + -structure["vocab_size"] % (multiple * sharding.tp)
    tensors = {
        **model.weights,
        **{r: model.weights[r].pad_rows(rows) for r in VOCABULARY_ROLES if r in model.weights},
    }

    args |= sharding.args(structure)
    args |= training_args(
        {**model.config, **section(model.config, TEXT_CONFIG)}, structure.has(Experts), resumes, remarks
    )
    if structure.has(Experts) and structure["mlp_bias"]:
        args["bias_dropout_fusion"] = False  # which grouped experts reject
    if consumer.lists_expert_layers and structure.has(Experts):
        args.setdefault("moe_layer_freq", [1] * structure["layers"])
    args |= {"padded_vocab_size": rows, "make_vocab_size_divisible_by": multiple}
    args |= {"bf16": model.dtype == BFLOAT16, "fp16": model.dtype == FLOAT16}
    is_grouped = options.grouped_gemm or args.get("moe_grouped_gemm")
    args |= {
        "moe_grouped_gemm": bool(is_grouped) or (structure.has(Mamba2) and structure.has(Experts)),
        "transformer_impl": impl,
        "ckpt_format": ckpt_format,
    }
    if structure.kind == "encoder":
        args["bert_binary_head"] = "next_sentence" in structure.parts
    if impl == "local":
        args |= _local_args(structure)
    if model.centred or PROVIDER in args:  # some providers centre by default
        args[CENTRED] = bool(model.centred)

    judge_entry(structure, remarks)
    if not consumer.has_run_config:
        judge_flags(model, structure, impl == "local", remarks)
    sizes = {
        "tp": sharding.tp,
        "pp": sharding.pp,
        "vpp": sharding.vpp,
        "ep": sharding.ep,
        "etp": sharding.etp,
    }
    remarks.facts |= {
        axis: size for axis, size in sizes.items() if size != (sharding.tp if axis == "etp" else 1)
    }
    if consumer.hint:
        remarks.facts["load with"] = consumer.hint.format(consumer.folder)
    remarks.facts["names"] = impl + (" (grouped experts)" if options.grouped_gemm else "")
    return Target(
        model, structure.changed(vocab_size=rows), tensors, sharding, impl == "local", consumer, args
    )


def _only_for_bridge(
    structure: Structure, args: Mapping[str, Any], options: Options, remarks: Remarks, ckpt_format: str
) -> str:
    """Gives the consumer whose files are written for a model that only Megatron-Bridge builds."""
    release = provider_of(args).last_release
    who = "Megatron-LM has no flags for this model. Megatron-Bridge builds it" + f" up to {release}" * bool(
        release
    )
    if options.for_ == "megatron-lm" or options.impl == "local":
        given = "--impl local" if options.impl == "local" else "--for megatron-lm"
        raise ReloomError(f"{who}, from Transformer Engine's layers. Leave out {given}.")
    remarks.notes += filter(None, [provider_of(args).loading])
    if ckpt_format == "torch_dist":
        remarks.notes += [] if options.for_ == "bridge" else [f"{who}, and the output has its names."]
        return "bridge"
    if structure["qk_norm_across_heads"] and (options.tp or 1) > 1:
        raise ReloomError(
            "Per-rank files do not tell a norm across heads that is cut by --tp. Use --to megatron."
        )
    remarks.note(
        f"{who}, but loads only torch_dist, which --to megatron writes. These files are for its load_state_dict."
    )
    return "megatron-lm"


def _require_value_head(model: Model, consumer: Consumer, remarks: Remarks) -> None:
    """Megatron-LM would take the head's few rows for the start of an LM head, and verl passes over them."""
    structure, head = model.described("megatron"), model.origins["sequence_head.weight"][0]
    if not consumer.value_head:
        able = " or ".join(f"--for {name}" for name, each in CONSUMERS.items() if each.value_head)
        raise ReloomError(
            f"Megatron-LM has no place for {head}. To keep that head, use --to megatron with {able}. "
            "To leave it out, name it with --drop."
        )
    remarks.note(
        f"{head} becomes the output_layer. Build the model with {consumer.value_head.format(structure['labels'])}."
    )


def _require_buildable(structure: Structure, provider: Provider, sharding: Sharding) -> None:
    asked = {f"--{axis}": getattr(sharding, axis) > 1 for axis in ("tp", "pp", "vpp", "etp")}
    asked["--stage-layers"] = len(set(sharding.stage_layers)) > 1
    if flags := [flag for flag in provider.lacks if asked[flag]]:
        raise ReloomError(f"This model cannot be divided by {flags[0]} for Megatron-Bridge.")
    for groups in structure.each("kv_heads"):
        if groups % sharding.tp and (provider.keeps_groups_whole or sharding.tp % groups):
            raise ReloomError(f"--tp {sharding.tp} does not divide a layer's {groups} key/value heads.")


def _local_args(structure: Structure) -> dict[str, Any]:
    """The fused kernels need Transformer Engine or Apex, and the fused softmax would ignore a window."""
    fusions = dict.fromkeys(
        ("apply_rope_fusion", "masked_softmax_fusion", "gradient_accumulation_fusion"), False
    )
    return fusions | {
        "no_persist_layer_norm": True,
        "spec": ["local"] if structure.kind == "encoder" else None,
    }


def _with_megatron_heads(model: Model, remarks: Remarks) -> Model:
    structure = model.described("megatron")
    if structure.kind == "decoder" and structure.tied and not structure.parts:
        remarks.note("The source has no LM head. Megatron's GPT has one, tied to the embedding.")
        return replace(model, structure=structure.changed(parts=frozenset(["lm_head"])))
    if structure.kind == "encoder-decoder" and structure.tied and structure.parts and not model.training:
        weights, origins = (
            {**model.weights, OUTPUT: model.weights[WORDS]},
            {**model.origins, OUTPUT: model.origins[WORDS]},
        )
        remarks.note("The tied LM head is written as a copy, since Megatron's T5 gives a tied one a bias.")
        return replace(model, structure=structure.changed(tied=False), weights=weights, origins=origins)
    if structure.kind == "decoder" and structure.parts == {"sequence_head"}:  # a tied one would not be loaded
        return replace(model, structure=structure.changed(tied=False))
    return model


def _expressible(model: Model) -> Structure:
    """Gives the structure as Megatron stores it, or a refusal that names each setting it cannot hold."""
    structure = model.described("megatron")
    is_bert, has_binary_head = structure.kind == "encoder", "next_sentence" in structure.parts
    if is_bert and not has_binary_head and isinstance(model.weights.get(TOKEN_TYPES), Zeros):
        structure = structure.changed(token_types=0)
    nearest = structure_of(args_for(structure), "encoder" if is_bert else "decoder", structure["vocab_size"])
    # Megatron's BERT has its pooler, binary head and two token types all together, or none of them.
    nearest = nearest.changed(
        parts=structure.parts, labels=structure["labels"], token_types=2 * has_binary_head
    )
    if losses := differences(structure, nearest):
        raise ReloomError(f"Megatron cannot compute this model:{describe_losses(losses)}")
    heads = {"lm_head", "pooler", "next_sentence"} if has_binary_head else {"lm_head"}
    if not is_bert and structure.parts == {"sequence_head"}:
        return structure
    if spare := structure.parts - heads:
        names = [model.origins[role][0] for role in model.weights if part_of(role) in spare]
        raise ReloomError(
            f"Megatron has no place for {some(names)}. To leave them out, name them with --drop."
        )
    if lacking := heads - structure.parts:
        raise ReloomError(f"Megatron's model has a {some(sorted(lacking))}, which the source lacks.")
    return structure


def extra_state_owner(name: str, binding: Binding, is_local: bool) -> str | None:
    """Gives the module that has an `_extra_state` entry on account of the tensor of this name, if one has."""
    module, is_weight, _ = name.rpartition(".weight")
    slot = binding.slots[0]
    if binding.rule.state_of:
        return binding.rule.state_of
    if not is_weight or binding.roles[0].startswith(("embedding.", "lm_head.")):
        return None
    is_layer = binding.rule.cut is Cut.WHOLE or (binding.rule.cut and len(slot.shape) == 2)
    return module if is_layer or (slot.is_norm_scale and not is_local) else None
