"""Takes a plain call of a BERT-like model straight from its embeddings to its fused layers.

For one short query, transformers' decorators, mask builder and loop over the layers are a good part of the call.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from reloom.fusion.hooks import attention_backend, has_hooks
from reloom.fusion.layer_call import Call
from reloom.fusion.layers import LayerForward, StackForward
from reloom.fusion.override import Override, argument_names, is_stock, override_of
from reloom.kernels.operands import is_plain
from reloom.kernels.private import CHILDREN, is_being_transformed

_MODELS = {"BertModel", "CamembertModel", "RobertaModel", "XLMRobertaModel"}
_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_OFF_UNLESS_ASKED = ("output_hidden_states", "output_attentions")

# By the code that would be left out: whether it does what `_around` does.
_proven: dict[object, bool] = {}


class ShortcutForward(Override):
    description = "calls its fused layers directly"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.names = argument_names(module)

    @staticmethod
    def suits(model: nn.Module) -> bool:
        return type(model).__name__ in _MODELS and is_stock(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed() or torch.is_grad_enabled():
            return self.stock(*args, **kwargs)
        given = dict(zip(self.names, args, strict=False), **kwargs)
        is_plain_call = len(given) == len(args) + len(kwargs) and self._understands(given)
        if not is_plain_call or not (chain := self._chain()) or not self._is_proven():
            return self.stock(*args, **kwargs)
        mask = _for_sdpa(given.get("attention_mask"))

        def layers(hidden: Tensor) -> Any:
            arguments = {"hidden_states": hidden, "attention_mask": mask}
            return chain[-1].run([Call(layer, arguments) for layer in chain], is_whole_stack=True)

        return _around(layers, self.module, given)

    def _understands(self, given: dict[str, Any]) -> bool:
        config, ids, mask = self.module.config, given.get("input_ids"), given.get("attention_mask")
        for name, value in given.items():
            if not (value is None or name in _INPUTS or (name == "return_dict" and value is True)):
                return False
        if ids is None or not is_plain(ids) or ids.dim() != 2 or not ids.numel():
            return False
        return (
            (mask is None or (is_plain(mask) and mask.shape == ids.shape))
            and all(getattr(config, name) is False for name in (*_OFF_UNLESS_ASKED, "is_decoder"))
            and config.return_dict is True
            and "is_causal" not in vars(config)
            and attention_backend(config) == "sdpa"
        )

    def _chain(self) -> list[LayerForward] | None:
        """Every layer, if nothing would notice that the encoder and its layers are not called."""
        encoder = vars(self.module)[CHILDREN]["encoder"]
        stack = override_of(encoder)
        if not isinstance(stack, StackForward) or encoder.training or has_hooks(encoder):
            return None
        first = override_of(next(iter(encoder.layer), encoder))
        if not isinstance(first, LayerForward) or first.obstacle() or not first.watch.allows_fusing():
            return None
        chain = stack.chain_from(first)
        return chain if len(chain) > 1 else None

    def _is_proven(self) -> bool:
        code = type(self.module).forward, type(vars(self.module)[CHILDREN]["encoder"]).forward
        if code not in _proven:
            _proven[code] = _is_wired_as_expected(self.module)
        return _proven[code]


def _for_sdpa(padding: Tensor | None) -> Tensor | None:
    if padding is None or padding.all():
        return None
    return padding.bool()[:, None, None].expand(-1, 1, padding.shape[1], -1)


def _around(layers: Callable[[Tensor], Any], model: Any, given: dict[str, Any]) -> Any:
    hidden: Any = layers(
        model.embeddings(input_ids=given["input_ids"], token_type_ids=given.get("token_type_ids"))
    )
    pooler = model.pooler
    return BaseModelOutputWithPoolingAndCrossAttentions(hidden, None if pooler is None else pooler(hidden))


class _StandIn(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def _is_wired_as_expected(model: Any) -> bool:
    """Runs this release's own `forward` around stand-ins for the parts, and compares it with `_around`."""

    def embed(input_ids: Tensor, token_type_ids: Tensor, position_ids: Any = None, **_: Any) -> Tensor:
        return (input_ids + 7.0 * token_type_ids + (position_ids is not None))[..., None]

    def layer(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden.sin()

    encoder = _with_parts(model.encoder, layer=nn.ModuleList([_StandIn(layer)]))
    twin = _with_parts(model, embeddings=_StandIn(embed), encoder=encoder, pooler=_StandIn(torch.cos))
    ids = torch.arange(3, device="cpu")[None]
    given: dict[str, Any] = {"input_ids": ids, "token_type_ids": ids % 2}
    try:
        wanted, found = type(model).forward(twin, **given), _around(layer, twin, given)
    except (AttributeError, RuntimeError, TypeError):  # it has a part that the stand-ins do not fit
        return False
    is_alike = type(wanted) is type(found) and wanted.keys() == found.keys()
    return is_alike and all(map(torch.equal, wanted.values(), found.values()))


def _with_parts(module: nn.Module, **parts: nn.Module) -> nn.Module:
    """A stock module of the same class and settings, without hooks, that holds these parts alone."""
    twin = copy.copy(module)
    nn.Module.__init__(twin)
    vars(twin).pop("forward", None)
    for name, part in parts.items():
        setattr(twin, name, part)
    return twin.eval()
