"""Holds a vocabulary's size to the tokens that are in use, before any row is cut as padding."""

from collections.abc import Iterator

from reloom.errors import ReloomError
from reloom.families.request import Request
from reloom.model.config import Config
from reloom.model.remarks import Remarks
from reloom.tensor.dtypes import bits
from reloom.tensor.lazy import Tensor


def special_ids(config: Config) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if key.endswith("_token_id"):
            yield from (
                (key, each) for each in (value if isinstance(value, list) else [value]) if type(each) is int
            )


def held_to_tokens(size: int, words: Tensor, config: Config, request: Request, remarks: Remarks) -> int:
    """Gives `size`, or as many more of the stored rows as the tokenizer and the special tokens use."""
    rows = words.shape[0]
    if size >= rows:
        return size
    users = {token: f"{key} {token:,}" for key, token in special_ids(config) if token < rows}
    if (highest := request.tokens.highest_id(rows)) is not None:
        users[highest] = f"the tokenizer's token {highest:,}"
    token = max(users, default=-1)
    # Rows of zeros were never trained: some published tokenizers have a token that their model has no row for.
    if token < size or not any(bits(block).any() for block in words.narrow(0, size, token + 1).blocks()):
        return size
    user = users[token]
    if "vocab_size" in request.overrides:
        raise ReloomError(
            f"A vocabulary of {size:,} would cut the row of {user}. Give --set vocab_size={token + 1}."
        )
    remarks.note(f"The vocabulary has {token + 1:,} tokens and not {size:,}, since {user} has a row.")
    return token + 1
