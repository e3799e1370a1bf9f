"""Every setting that this release knows, with its default, as JSON values."""

import argparse
import dataclasses
import json

from megatron.core.model_parallel_config import ModelParallelConfig
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from megatron.training.arguments import add_megatron_arguments
from megatron.training.models.bert import BertModelConfig
from megatron.training.models.gpt import GPTModelConfig
from megatron.training.models.hybrid import HybridModelConfig

CLASSES = [
    ModelParallelConfig,
    TransformerConfig,
    MLATransformerConfig,
    GPTModelConfig,
    HybridModelConfig,
    BertModelConfig,
]


def fields():
    found = {kind.__name__: {f.name: _default(f) for f in dataclasses.fields(kind)} for kind in CLASSES}
    parser = add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    found["args"] = vars(parser.parse_args([]))
    found["parser"] = {
        flag: {
            "dest": action.dest,
            "group": group.title,
            "type": action.type,
            "nargs": action.nargs,
            "const": action.const,
            "default": action.default,
            "choices": action.choices and list(action.choices),
        }
        for group in parser._action_groups
        for action in group._group_actions
        for flag in action.option_strings
    }
    return json.loads(json.dumps(found, default=lambda value: getattr(value, "__name__", None) or str(value)))


def _default(field):
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return "<required>" if field.default is dataclasses.MISSING else field.default
