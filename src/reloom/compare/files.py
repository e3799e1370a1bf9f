"""Which of the files beside the weights differ: tokenizer, chat templates, generation settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from reloom.errors import some
from reloom.model.privacy import without_private
from reloom.model.tokens import VOCABULARIES, Tokens, parsed
from reloom.opening.companions import LEGAL
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor

_BOOKKEEPING = {"transformers_version", "_from_model_config", "__version__", "name_or_path", "_commit_hash"}
_KEYS = {"chat_template": "chat template", "eos_token": "end token", "eos_token_id": "end token"}


@dataclass(frozen=True)
class FileDifference:
    name: str
    detail: str


def file_differences(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> list[FileDifference]:
    names = [name for name in sorted({*a, *b}) if name not in LEGAL]
    details = {
        name: _difference(name, a[name], b[name]) if name in a and name in b else f"only in {'AB'[name in b]}"
        for name in names
    }
    # A tokenizer that was rebuilt from a GGUF file, or saved again, is spelt otherwise.
    if details.get("tokenizer.json") == "another tokenizer" and Tokens(a).texts == Tokens(b).texts != {}:
        details["tokenizer.json"] = "the same tokens in another definition"
    return [FileDifference(name, detail) for name, detail in details.items() if detail]


def _difference(name: str, a: Tensor, b: Tensor) -> str:
    if same_bits(a, b):
        return ""
    kind = "tokenizer" if name in VOCABULARIES else "chat template" if "chat_template" in name else "content"
    left, right = (parsed(side) if name.endswith(".json") else None for side in (a, b))
    if not isinstance(left, dict) or not isinstance(right, dict):
        return "" if left is not None and left == right else f"another {kind}"
    left, right = without_private(left), without_private(right)
    keys = [key for key in left | right if key not in _BOOKKEEPING and left.get(key) != right.get(key)]
    if keys and kind != "content":
        return f"another {kind}"
    keys.sort(key=lambda key: key not in _KEYS)
    return (
        keys and "differs in " + some(f"{key} ({_KEYS[key]})" if key in _KEYS else key for key in keys)
    ) or ""
