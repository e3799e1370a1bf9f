"""What a LoRA run records of itself, in Bridge's run_config.yaml or ms-swift's args."""

import math
import os
from dataclasses import dataclass, field

from reloom.containers.text import read_yaml
from reloom.errors import ReloomError, some
from reloom.layouts.megatron.settings.bridge_reading import RUN_CONFIG, bridge_args
from reloom.model.config import Config, setting
from reloom.storage.location import Location

# What `--set` may say of a run, beside its scale.
RUN_KEYS = ("tensor_model_parallel_size", "expert_tensor_parallel_size", "moe_shared_expert_overlap")

_METHODS = ("LoRA", "VLMLoRA", "CanonicalLoRA", "DoRA")


@dataclass(frozen=True)
class Run:
    is_swift: bool
    alpha: float
    is_rank_stabilised: bool = False
    base: str | None = None  # what it started from
    hub_base: str | None = None  # the same in Hugging Face's layout, as far as the run knows
    args: Config = field(default_factory=dict)  # Megatron-LM's
    is_sharding_known: bool = True

    def scale(self, rank: int) -> float:
        return self.alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)

    @property
    def tp(self) -> int:
        return setting(self.args, "tensor_model_parallel_size", int, 1)

    @property
    def etp(self) -> int:
        return setting(self.args, "expert_tensor_parallel_size", int, self.tp)

    @property
    def shared_expert_copies(self) -> int:
        """With the overlap, Bridge's adapter gives every rank the whole update, and the layer then sums the ranks."""
        return (
            self.tp
            if not self.is_swift and setting(self.args, "moe_shared_expert_overlap", bool, False)
            else 1
        )


def swift_run(args: Config, overrides: Config, folder: Location) -> Run:
    stated = {**args, **overrides}
    if "tensor_model_parallel_size" not in stated:
        raise ReloomError(
            f"{folder} has no args, and the order of its rows depends on TP. Give --set tensor_model_parallel_size=N."
        )
    if args.get("new_special_tokens"):
        raise ReloomError(
            f"{folder} is of a run that added tokens, which its base lacks. Export it with ms-swift."
        )
    return Run(
        is_swift=True,
        alpha=_alpha(stated.get("lora_alpha"), folder),
        is_rank_stabilised=setting(stated, "use_rslora", bool, False),
        base=_first(args, "mcore_model", "load", "model_dir", "model"),
        hub_base=_first(args, "model"),
        args=stated,
    )


def bridge_run(folder: Location, overrides: Config) -> Run:
    file = folder / RUN_CONFIG
    config = read_yaml(file) if file.is_file() else {}
    peft, model, checkpoint = (_section(config, name) for name in ("peft", "model", "checkpoint"))
    method = str(peft.get("_target_", "LoRA")).rpartition(".")[2]
    if method not in _METHODS:
        raise ReloomError(f"{file} describes the PEFT method {method:.40}. reloom reads {some(_METHODS)}.")
    args = (bridge_args(file) if model else {}) | {
        key: overrides[key] for key in RUN_KEYS if key in overrides
    }
    run = Run(
        is_swift=False,
        alpha=_alpha(overrides.get("lora_alpha", peft.get("alpha")), folder),
        base=_first(checkpoint, "pretrained_checkpoint") or _first(model, "hf_model_id"),
        hub_base=_first(model, "hf_model_id"),
        args=args,
        is_sharding_known=bool(config or args),
    )
    if peft.get("experts_shared_outer_loras") and run.etp > 1:
        raise ReloomError(
            f"{file} has experts_shared_outer_loras with ETP {run.etp}, which reloom does not read."
        )
    return run


def _alpha(alpha: object, folder: Location) -> float:
    if alpha is None:
        raise ReloomError(f"{folder} holds a LoRA adapter, but not its scale. Give --set lora_alpha=N.")
    return setting({"lora_alpha": alpha}, "lora_alpha", float)


def _section(config: Config, name: str) -> Config:
    return section if isinstance(section := config.get(name), dict) else {}


def _first(record: Config, *keys: str) -> str | None:
    """`model_dir` is only a local copy of `model`, so it counts where it still is."""
    values = ((key, record.get(key)) for key in keys)
    names = (v for key, v in values if v and isinstance(v, str) and (key != "model_dir" or os.path.isdir(v)))
    return next(names, None)
