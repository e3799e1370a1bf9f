"""How the model that a provider builds names the tensors of a plain GPT.

A renaming changes the bindings, and the same bindings read and write, so nothing has to undo it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from reloom.model.packing import Binding
from reloom.model.structure import Structure

LANGUAGE_MODEL = "language_model."

_OF_A_FEED = re.compile(r"layers\.\d+\.(mlp|moe)\.")


@dataclass(frozen=True, kw_only=True)
class Renaming:
    prefix: str = ""  # It stands before every name of the language model.
    layers_for_each: int = 1  # With 2, a layer's mixer is one layer, and its feed-forward block is the next.
    # These stand for `self_attention` in torch_dist, in the layers without a window and in those with one.
    attention_by_window: tuple[str, ...] = ()
    second_names: Mapping[str, str] = field(default_factory=dict)  # These modules are saved under both.

    def applied(self, bindings: list[Binding], structure: Structure, is_dist: bool) -> list[Binding]:
        windows = structure.each("window") if is_dist and self.attention_by_window else []
        for binding in bindings if windows or self.layers_for_each > 1 else ():
            layer, rule = binding.layer, binding.rule
            if layer is None or layer >= structure["layers"]:
                continue
            if self.layers_for_each > 1:
                binding.numbers = (2 * layer + bool(_OF_A_FEED.match(binding.roles[0])), *binding.numbers[1:])
            if windows and ".self_attention." in rule.name:
                module = self.attention_by_window[bool(windows[layer])]
                name = rule.name.replace(".self_attention.", f".{module}.")
                also = (own.replace(".self_attention.", f".{module}.") for own in rule.also)
                binding.rule = replace(rule, name=name, also=(*also, rule.name, *rule.also))
        for binding in [binding for binding in bindings if binding.rule.name in self.second_names]:
            second = self.second_names[binding.rule.name]
            bindings.append(replace(binding, rule=replace(binding.rule, name=second, state_of=second)))
        return bindings

    def layers_by_attention(self, structure: Structure) -> dict[str, list[int]]:
        """Where each name of the attention is stacked, these are the layers in its stack."""
        return {
            module: [layer for layer, window in enumerate(structure.each("window")) if bool(window) == slides]
            for slides, module in enumerate(self.attention_by_window)
        }
