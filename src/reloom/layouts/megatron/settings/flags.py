"""The Megatron-LM flags that give a run its `args`."""

from reloom.model.config import Config

_FLAG_NAMES = {
    "layernorm_epsilon": "--norm-epsilon",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "virtual_pipeline_model_parallel_size": "--num-virtual-stages-per-pipeline-rank",
}
_SWITCHED_OFF_BY = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "apply_rope_fusion": "--no-rope-fusion",
    "masked_softmax_fusion": "--no-masked-softmax-fusion",
    "gradient_accumulation_fusion": "--no-gradient-accumulation-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
    "dsa_indexer_weights_proj_use_quantization": "--no-dsa-indexer-weights-proj-use-quantization",
    "muon_split_qkv": "--muon-no-split-qkv",
    "bert_binary_head": "--bert-no-binary-head",
}


def flags_for(args: Config) -> list[str]:
    flags = []
    for name, value in args.items():
        flag = _FLAG_NAMES.get(name, "--" + name.replace("_", "-"))
        if name in _SWITCHED_OFF_BY:
            flags += [] if value else [_SWITCHED_OFF_BY[name]]
        elif value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            flags += [flag, _spelt(value)]
    return flags


def _spelt(value: object) -> str:
    match value:
        case [str(word)]:
            return word
        case tuple():
            return ",".join(map(str, value))
        case list():
            return str(value).replace(" ", "")
    return str(value)
