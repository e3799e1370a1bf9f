"""What `reloom edit` was asked for, in the one order in which edits compose."""

from dataclasses import dataclass, replace

from reloom.model.model import Model
from reloom.model.tokens import Tokens
from reloom.steps.editing.experts import upcycled
from reloom.steps.editing.layers import with_layers
from reloom.steps.editing.text_only import text_only
from reloom.steps.editing.untie import untied
from reloom.steps.editing.vocabulary import with_vocabulary


@dataclass(frozen=True, kw_only=True)
class Edits:
    text_only: bool = False
    layers: tuple[int, ...] | None = None
    untie: bool = False
    vocab_size: int | None = None
    experts: int | None = None
    experts_per_token: int | None = None

    def applied(self, model: Model, tokenizer: Tokens | None) -> Model:
        model = replace(model, remarks=model.remarks.copy())
        if self.text_only:
            model = text_only(model)
        if self.layers:
            model = with_layers(model, self.layers)
        if self.vocab_size or tokenizer:
            model = with_vocabulary(model, self.vocab_size, tokenizer)
        if self.untie:
            model = untied(model)
        if self.experts and self.experts_per_token:
            model = upcycled(model, self.experts, self.experts_per_token)
        return model
