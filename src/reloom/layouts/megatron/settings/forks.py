"""Settings that forks and training tools add to a run's `args`. None is passed over in silence."""

import re
from collections.abc import Mapping
from typing import Any

from reloom.errors import ReloomError, some
from reloom.families.request import Request
from reloom.layouts.megatron.settings.args import MAPPED
from reloom.layouts.megatron.settings.harmless import HARMLESS
from reloom.layouts.megatron.settings.refused import REFUSED
from reloom.layouts.megatron.settings.spellings import TRANSLATED
from reloom.layouts.megatron.settings.training import TRAINING_ARGS
from reloom.model.config import Config
from reloom.model.remarks import Difference, Remarks

FORK_SETTING = Difference(
    "fork-setting",
    "A Megatron run has a fork's own setting switched on, which may change what the model computes.",
    "Look the setting up in the fork, and accept it if it leaves the forward pass alone.",
)

# Hugging Face's keys, which some forks obey and some only record beside the argument that they obey.
_RIVALS = {"rope_theta": "rotary_base", "rms_norm_eps": "layernorm_epsilon", "head_dim": "kv_channels"}

KNOWN = MAPPED | REFUSED | TRANSLATED | TRAINING_ARGS | HARMLESS | {*_RIVALS}


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({'|'.join(words.split())})s?(_|$)")


_ARITHMETIC = _any_word(
    r"""\w*rope rotary theta yarn alibi \w*norm eps epsilon attn attention softmax \w*cap(ping)? logit
    window sliding gate gated \w*glu \w*gelu activation act bias qk qkv residual multiplier mup temperature positional
    position embed emb embedding expert router routed routing moe mlp ffn interleaved? scale scaling clip head"""
)
_OPERATION = _any_word(
    r"""lr optim\w* adam\w* muon sgd lion soap momentum decay warmup grad\w* loss coeff? dropout init\w* freeze frozen
    log\w*ging log wandb swanlab tensorboard mlflow comet logger report profil\w+ timing timeout trace
    debug verbose dump save load ckpt checkpoint\w* resume finetune dir path file name url host port id
    interval freq exit data\w* tokenizer template prompt packing packed pad\w* cache shuffle split workers?
    stream\w* system truncation
    train\w* eval\w* valid\w* val test iter\w* epoch step sample batch\w* seed rng seq\w* length len tokens?
    parallel\w* distributed dist rank world nccl comm overlap bucket ddp fsdp\w* device gpu cuda cpu offload\w* memory
    mem backend fusion fused recompute fp\d+ bf16 dtype precision inference rollout reward rl grpo dpo kto ppo kl ref
    lora adapter target vllm sglang hub hf aws s3 api auth secret password passwd credential user project job exp"""
)
# Where a name has words of both kinds, these decide that it is about training.
_NEVER_ARITHMETIC = _any_word(
    r"lr adam\w* muon grad\w* loss coeff? dropout init\w* freeze log dir path file backend fusion recompute "
    r"offload\w* overlap inference rollout reward rl grpo ppo kl lora vllm sglang dtype fp\d+"
)


def may_bear_on_arithmetic(name: str) -> bool:
    """Judges by the name alone, and errs towards yes."""
    if _ARITHMETIC.search(name):
        return not _NEVER_ARITHMETIC.search(name)
    return not _OPERATION.search(name)


def unknown_settings(args: Config) -> list[str]:
    """Names those that are switched on. Their values are never shown, since one may be a credential."""
    return [
        name
        for name, value in args.items()
        if isinstance(name, str) and name not in KNOWN and not name.startswith("_")
        if value and may_bear_on_arithmetic(name)
    ]


def judge_fork_settings(args: Config, remarks: Remarks) -> None:
    if unknown := unknown_settings(args):
        remarks.differ(
            FORK_SETTING,
            f"The run has settings that Megatron lacks, and so would the output: {some(unknown, 50)}.",
        )


def hugging_face_keys(args: Config, request: Request) -> dict[str, Any]:
    """Gives what the run records in Hugging Face's own form."""
    for key, rival in _RIVALS.items():
        own, other = args.get(key), args.get(rival)
        is_settled = key in request.overrides or key in request.given
        if isinstance(own, int | float) and other is not None and own != other and not is_settled:
            raise ReloomError(
                f"The run has {key} = {own} beside {rival} = {other!r:.40}, and does not say which its code obeyed. "
                f"Settle it with --set {key}={own} or --set {key}={other!r:.40}."
            )
    scaling = args.get("rope_scaling")  # ms-swift 3 computes its rope from this
    if isinstance(scaling, Mapping):
        return {"rope_scaling": dict(scaling)} if scaling else {}
    if scaling and not isinstance(scaling, bool):
        raise ReloomError(
            "The run's rope_scaling is not a mapping, so reloom cannot tell how it stretches positions."
        )
    return {}
