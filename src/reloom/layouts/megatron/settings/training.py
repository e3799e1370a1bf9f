"""Settings that change how a model trains and not what it computes. Megatron's defaults are not transformers'."""

from typing import Any

from reloom.model.config import Config, setting
from reloom.model.remarks import Remarks
from reloom.model.training import TRAINING_SETTING

# By model type: its key for each dropout, and transformers' default for both.
_DROPOUTS = {
    "gpt2": ("attn_pdrop", "resid_pdrop", 0.1),
    "megatron-bert": ("attention_probs_dropout_prob", "hidden_dropout_prob", 0.1),
    **dict.fromkeys(("t5", "mt5"), ("dropout_rate", "dropout_rate", 0.1)),
    "phi3": ("attention_dropout", "resid_pdrop", 0.0),
}
_USUAL_DROPOUTS = ("attention_dropout", "hidden_dropout", 0.0)
_ROUTER_KEYS = {
    "moe_aux_loss_coeff": "router_aux_loss_coef",
    "moe_z_loss_coeff": "router_z_loss_coef",
    "moe_input_jitter_eps": "router_jitter_noise",
}

CAPACITIES = ("moe_expert_capacity_factor", "moe_expert_rank_capacity_factor")
_DROP_POLICY = "moe_token_drop_policy"

TRAINING_ARGS = {"attention_dropout", "hidden_dropout", *_ROUTER_KEYS}
_ROUTER_KEYS |= {name: name for name in CAPACITIES}  # No family has them, but a reshard needs them.


def training_args(config: Config, has_experts: bool, resumes: bool, remarks: Remarks) -> dict[str, Any]:
    attention, hidden, default = _DROPOUTS.get(config.get("model_type", ""), _USUAL_DROPOUTS)
    args: dict[str, Any] = {
        "attention_dropout": setting(config, attention, float, default),
        "hidden_dropout": setting(config, hidden, float, default),
    }
    if (embedding := config.get("embd_pdrop", args["hidden_dropout"])) != args["hidden_dropout"]:
        text = (
            f"embd_pdrop is {embedding}, but in training Megatron drops from the embedding at its one "
            f"--hidden-dropout. --set embd_pdrop={args['hidden_dropout']} settles it."
        )
        remarks.differ(TRAINING_SETTING, text) if resumes else remarks.note(text)
    if has_experts:
        stated = {"router_aux_loss_coef": config.get("aux_loss_alpha"), **config}  # DeepSeek's name for it
        args |= {
            arg: value for arg, key in _ROUTER_KEYS.items() if (value := setting(stated, key, float, 0.0))
        }
        if config.get("seq_aux") is True and "moe_aux_loss_coeff" in args:
            args["moe_router_load_balancing_type"] = "seq_aux_loss"
        if config.get(_DROP_POLICY) == "position":
            args[_DROP_POLICY] = "position"
    return args


def training_keys(args: Config, model_type: str, has_experts: bool) -> dict[str, Any]:
    """This is the inverse, for what the run records as one number."""
    attention, hidden, _ = _DROPOUTS.get(model_type, _USUAL_DROPOUTS)
    keys = {"attention_dropout": attention}
    # Other families have none, but a reshard needs it.
    if model_type in _DROPOUTS or args.get("hidden_dropout"):
        keys["hidden_dropout"] = hidden
    keys |= {arg: key for arg, key in _ROUTER_KEYS.items() if has_experts and args.get(arg)}
    found: dict[str, Any] = {
        key: float(args[arg])
        for arg, key in keys.items()
        if type(args.get(arg)) in (int, float) and args[arg] >= 0
    }
    if CAPACITIES[0] in found and args.get(_DROP_POLICY) == "position":
        found[_DROP_POLICY] = "position"
    return found
