"""A model as reloom holds it: a structure, and lazy tensors by role."""

from collections import Counter
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reloom.errors import ReloomError
from reloom.model.architecture import Architecture, flat_view
from reloom.model.family import Family
from reloom.model.remarks import Remarks
from reloom.model.source import Source
from reloom.model.structure import Structure
from reloom.model.tokens import Tokens
from reloom.model.training import Training
from reloom.quant.base import Quantised
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32, FLOATS, DType
from reloom.tensor.lazy import Tensor


class _ByRole(Mapping[str, Tensor]):
    """Lists roles, and finds the stored names too."""

    def __init__(self, roles: Mapping[str, Tensor], names: Mapping[str, Tensor]) -> None:
        self._roles, self._names = roles, names

    def __getitem__(self, key: str) -> Tensor:
        return self._roles[key] if key in self._roles else self._names[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._roles)

    def __len__(self) -> int:
        return len(self._roles)

    def items(self) -> ItemsView[str, Tensor]:
        return self._roles.items()

    def values(self) -> ValuesView[Tensor]:
        return self._roles.values()


@dataclass(frozen=True, kw_only=True)
class Model:
    """An open checkpoint. `tensors` gives a lazy tensor for each role, with `shape`, `dtype` and `read()`.

    `architecture` has the settings, and `hf_config()` gives them in Hugging Face's keys. If reloom has no table
    for the model, `architecture` is None, and the tensors keep their Hugging Face names.
    """

    structure: Structure | None
    weights: Mapping[str, Tensor]  # with the values that are stored
    centred: frozenset[str] = frozenset()  # the norms among them that are stored less one
    config: Mapping[str, Any]  # in Hugging Face's keys, with those that change no arithmetic too
    family: Family | None = None
    obstacle: str = ""  # why `structure` or `family` is None
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # role to stored names
    own_names: Mapping[str, Tensor] = field(default_factory=dict)  # to which `tensors` answers too
    companions: Mapping[str, Tensor] = field(default_factory=dict)  # tokenizer files and such, as bytes
    training: Training | None = None  # read only on request
    base: "Model | None" = None  # of an unmerged adapter, whose `weights` have peft's names
    quantised: Quantised | None = None  # With this, `weights` are the values that the codes stand for.
    source: Source = field(default_factory=Source)
    remarks: Remarks = field(default_factory=Remarks)  # of reading it, and of each step since

    def __repr__(self) -> str:
        return f"<Model {self.config.get('model_type')} of {len(self.weights)} tensors>"

    @cached_property
    def architecture(self) -> Architecture | None:
        return flat_view(self.structure) if self.structure else None

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.companions)

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Gives `weights`, with one added to the zero-centred norms, in float32."""
        scales = {role: affine(self.weights[role], role, shift=1.0, dtype=FLOAT32) for role in self.centred}
        return (
            _ByRole({**self.weights, **scales}, self.own_names) if scales or self.own_names else self.weights
        )

    @cached_property
    def dtype(self) -> DType | None:
        return common_dtype(self.weights)

    def described(self, layout: str) -> Structure:
        """Gives the structure, without which `layout` cannot be written."""
        if self.structure is None:
            raise ReloomError(f"This model converts to hf only, not to {layout}: {self.obstacle}")
        return self.structure

    def reduced_to(self, structure: Structure, remarks: Remarks, reason: str) -> "Model":
        """Gives it another structure, and drops by name the tensors that this has no place for."""
        for role in self.weights:
            if role not in structure.slots:
                remarks.dropped |= dict.fromkeys(self.origins[role], reason)
        weights = {role: self.weights[role] for role in structure.slots}
        centred, training = self.centred.intersection(weights), self.training and self.training.only(weights)
        return replace(self, structure=structure, weights=weights, centred=centred, training=training)

    @property
    def moments(self) -> dict[str, Tensor]:
        """Gives all of the optimizer's, each under its kind and its role, as in `exp_avg.ROLE`."""
        moments = self.training.moments if self.training else {}
        return {f"{kind}.{role}": tensor for kind, of in moments.items() for role, tensor in of.items()}

    def holding(self, values: Mapping[str, Tensor]) -> "Model":
        """Puts `values` in the place of those weights, so that whatever arranges weights arranges them."""
        return replace(self, weights={**self.weights, **values}, training=None)

    def hf_config(self) -> dict[str, Any]:
        """Gives `config`, brought up to date with the structure."""
        if self.family is None or self.structure is None:
            return dict(self.config)
        mapped, count = self.family.keys, self.structure["labels"]
        config = {"architectures": [self.family.nearest_class(self.structure.parts, self.config)]}
        config |= self.family.config(self.structure)
        carried = {
            key: value for key, value in self.config.items() if key not in mapped and key not in config
        }
        labels = carried.get("id2label")
        if count and not (isinstance(labels, dict) and len(labels) == count):
            names = [f"LABEL_{number}" for number in range(count)]
            carried["id2label"] = {str(number): name for number, name in enumerate(names)}
            carried["label2id"] = {name: number for number, name in enumerate(names)}
            carried.pop("num_labels", None)
        return config | carried


def common_dtype(tensors: Mapping[str, Tensor]) -> DType | None:
    """Gives the floating-point dtype that most of the values have."""
    sizes: Counter[DType] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.size
    return next((dtype for dtype, _ in sizes.most_common() if dtype in FLOATS), None)
