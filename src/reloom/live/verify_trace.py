"""Runs a transformers model once, and keeps what each of its stages gave."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from reloom.errors import ReloomError

Trace = dict[str, torch.Tensor]  # by the stage's name, in the order in which they ran

_SAME_OUTPUT = {"prediction_logits": "logits"}


def random_inputs(vocab_size: int, token_types: int, length: int) -> dict[str, torch.Tensor]:
    """Gives one sequence: a batch would need a padding token, which many decoders lack."""
    generator = torch.Generator().manual_seed(0)
    bounds = {"input_ids": vocab_size, "decoder_input_ids": vocab_size, "token_type_ids": token_types}
    inputs = {
        name: torch.randint(bound, (1, length), generator=generator)
        for name, bound in bounds.items()
        if bound
    }
    return inputs | {"attention_mask": torch.ones(1, length, dtype=torch.long)}


def trace(model: PreTrainedModel, inputs: Mapping[str, torch.Tensor]) -> Trace:
    accepted = inspect.signature(model.forward).parameters
    if model.main_input_name != "input_ids":
        raise ReloomError(
            f"verify feeds tokens, but {type(model).__name__} takes {model.main_input_name}. "
            "`reloom diff` compares any model."
        )
    given = {name: values for name, values in inputs.items() if name in accepted}
    two_stacks = "decoder_input_ids" in given
    stacks: dict[str, Trace] = {"encoder ": {}, "decoder ": {}} if two_stacks else {"": {}}
    recorder = _Recorder(stacks)
    for path, layers in _layer_lists(model):
        stack = ("decoder " if "decoder" in path else "encoder ") if two_stacks else ""
        for layer in layers:
            layer.register_forward_pre_hook(recorder.before(stack), with_kwargs=True)
            layer.register_forward_hook(recorder.after(stack, path))
    with torch.no_grad():
        outputs = model(**given, output_hidden_states=True, return_dict=True)

    stages: Trace = {}
    for stack, found in stacks.items():
        stages |= {stack + name: values for name, values in found.items()}
        states = outputs.get(f"{stack.replace(' ', '_')}hidden_states") or [None]
        # Some bare models apply their last norm after the last of `hidden_states`.
        final = outputs.get(
            "encoder_last_hidden_state" if stack == "encoder " else "last_hidden_state", states[-1]
        )
        if final is not None:
            stages[f"{stack}final state"] = final
    for name, values in outputs.items():
        if isinstance(values, torch.Tensor) and not name.endswith("last_hidden_state"):
            stages[_SAME_OUTPUT.get(name, name)] = values
    return stages


def _layer_lists(module: torch.nn.Module, path: str = "") -> Iterator[tuple[str, torch.nn.ModuleList]]:
    """Gives the outermost lists of modules, which in every family are its layers."""
    for name, child in module.named_children():
        if isinstance(child, torch.nn.ModuleList):
            yield f"{path}{name}", child
        else:
            yield from _layer_lists(child, f"{path}{name}.")


class _Recorder:
    """Numbers layers as they are called, since some models call one layer many times."""

    def __init__(self, stacks: dict[str, Trace]) -> None:
        self.stacks = stacks
        self.calls: Counter[str] = Counter()
        self.lists: dict[str, str] = {}  # each stack's first list to run; any other is a part of its layers

    def before(self, stack: str) -> Callable[..., None]:
        def hook(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            values = args[0] if args else kwargs.get("hidden_states")
            if not self.stacks[stack] and isinstance(values, torch.Tensor):
                self.stacks[stack]["embeddings"] = values.clone()

        return hook

    def after(self, stack: str, path: str) -> Callable[..., None]:
        def hook(module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
            values = output[0] if isinstance(output, tuple | list) else output
            if isinstance(values, torch.Tensor) and self.lists.setdefault(stack, path) == path:
                self.stacks[stack][f"layer {self.calls[stack]}"] = values.clone()
                self.calls[stack] += 1

        return hook
