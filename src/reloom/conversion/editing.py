"""`reloom edit` as a change to a conversion's source."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from reloom.containers.text import read_json
from reloom.conversion.provenance import made_by, with_rounding_judged
from reloom.errors import ReloomError, require_count
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.model.structure import MAX_EXPERTS
from reloom.model.tokens import TOKENIZER_FILES, Tokens
from reloom.opening.companions import companions_in
from reloom.opening.hub import is_hub_id, locate
from reloom.steps.base import Target
from reloom.steps.editing.edits import Edits
from reloom.steps.editing.layers import parse_layers
from reloom.steps.editing.vocabulary import MAX_VOCABULARY
from reloom.storage.location import Location


@dataclass(frozen=True)
class Editing:
    edits: Edits
    tokenizer: PathLike | None

    @classmethod
    def of(
        cls,
        layers: Sequence[int] | str | None,
        vocab_size: int | None,
        tokenizer: PathLike | None,
        untie: bool,
        text_only: bool,
        experts: int | None,
        experts_per_token: int | None,
    ) -> "Editing":
        if (experts is None) != (experts_per_token is None):
            raise ReloomError("Give --experts and --experts-per-token together.", code="usage")
        if experts is not None:
            require_count(
                "--experts-per-token", experts_per_token, require_count("--experts", experts, MAX_EXPERTS)
            )
        edits = Edits(
            text_only=text_only,
            layers=None if layers is None else parse_layers(layers),
            untie=untie,
            vocab_size=None
            if vocab_size is None
            else require_count("--vocab-size", vocab_size, MAX_VOCABULARY),
            experts=experts,
            experts_per_token=experts_per_token,
        )
        if edits == Edits() and tokenizer is None:
            raise ReloomError(
                "Name an edit: --layers, --vocab-size, --tokenizer, --untie, --text-only or --experts.",
                code="usage",
            )
        return cls(edits, tokenizer)

    def applied(self, model: Model, target: Target) -> Model:
        step = {"step": "edit"} | {name: value for name, value in asdict(self.edits).items() if value}
        tokens = None
        if self.tokenizer is not None:
            folder = _tokenizer_folder(self.tokenizer)
            for name in folder.matching([name for name in TOKENIZER_FILES if name.endswith(".json")]):
                read_json(folder / name)  # One that is no JSON would otherwise count as empty.
            if not (tokens := Tokens(companions_in(folder))).texts:
                raise ReloomError(f"--tokenizer {folder} holds no vocabulary, such as tokenizer.json.")
            step["tokenizer"] = str(self.tokenizer) if is_hub_id(self.tokenizer) else folder.name
        edited = self.edits.applied(with_rounding_judged(model, target), tokens)
        return replace(edited, source=made_by(step, model.source, [model.source]))


def _tokenizer_folder(path: PathLike) -> Location:
    place = locate(path, weights=False)
    if place.is_file() and place.name in TOKENIZER_FILES:
        return place.parent
    if not place.is_dir():
        raise ReloomError(f"--tokenizer {place} is no tokenizer's folder.", code="not_found")
    return place
