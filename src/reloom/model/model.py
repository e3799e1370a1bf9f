"""A model as reloom holds it: an architecture, and lazy tensors by role."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from reloom.errors import ReloomError
from reloom.model.architecture import Architecture
from reloom.model.ledger import Remarks
from reloom.model.roles import role_shapes
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS, DType
from reloom.tensor.lazy import Tensor

if TYPE_CHECKING:
    from reloom.families.family import Family


@dataclass(frozen=True, kw_only=True)
class Model:
    """`tensors` are keyed by role. If reloom has no table for the model, `architecture` is None and
    they keep their Hugging Face names."""

    architecture: Architecture | None
    tensors: Mapping[str, Tensor]
    config: Mapping[str, Any]  # in Hugging Face's keys, with those that change no arithmetic too
    family: "Family | None" = None
    obstacle: str = ""  # why `architecture` or `family` is None
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # role to stored names
    companions: Mapping[str, Tensor] = field(default_factory=dict)  # tokenizer files and such, as bytes
    companion_folders: tuple[Location, ...] = ()  # where a layout keeps those, if not in its top folder
    zero_centred_norms: bool = False  # how the source stored them; `tensors` have the one added

    def __repr__(self) -> str:
        return f"<Model {self.config.get('model_type')} of {len(self.tensors)} tensors>"

    @cached_property
    def dtype(self) -> DType | None:
        """The floating-point dtype that most of the weights have."""
        sizes: Counter[DType] = Counter()
        for tensor in self.tensors.values():
            sizes[tensor.dtype] += tensor.size
        return next((dtype for dtype, _ in sizes.most_common() if dtype in FLOATS), None)

    def described(self, layout: str) -> Architecture:
        """The architecture, without which `layout` cannot be written."""
        if self.architecture is None:
            raise ReloomError(f"This model converts to hf only, not to {layout}: {self.obstacle}")
        return self.architecture

    def reduced_to(self, arch: Architecture, remarks: Remarks, reason: str) -> "Model":
        """With another architecture, and the tensors that it has no place for dropped by name."""
        kept = role_shapes(arch)
        for role in self.tensors:
            if role not in kept:
                remarks.dropped |= dict.fromkeys(self.origins[role], reason)
        return replace(self, architecture=arch, tensors={role: self.tensors[role] for role in kept})

    def hf_config(self) -> dict[str, Any]:
        """`config`, brought up to date with the architecture."""
        if self.family is None or self.architecture is None:
            return dict(self.config)
        arch, mapped = self.architecture, self.family.keys
        config = {"architectures": [self.family.nearest_class(arch.parts, self.config)]}
        config |= self.family.config(arch)
        carried = {
            key: value for key, value in self.config.items() if key not in mapped and key not in config
        }
        labels = carried.get("id2label")
        if arch.labels and not (isinstance(labels, dict) and len(labels) == arch.labels):
            names = [f"LABEL_{number}" for number in range(arch.labels)]
            carried["id2label"] = {str(number): name for number, name in enumerate(names)}
            carried["label2id"] = {name: number for number, name in enumerate(names)}
            carried.pop("num_labels", None)
        return config | carried
