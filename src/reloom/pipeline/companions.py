"""The files that travel with the weights: tokenizer, generation settings, and a model's own code."""

from fnmatch import fnmatchcase

from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import whole_file

# Python files are copied as bytes and never run: a config's `auto_map` refers to them.
PATTERNS = (
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "tekken.json",
    "*.tiktoken",
    "tiktoken.model",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
)


def companions_in(folder: Location) -> dict[str, Tensor]:
    names = [name for name in folder.names() if any(fnmatchcase(name, pattern) for pattern in PATTERNS)]
    return {name: whole_file(folder / name) for name in names if (folder / name).is_file()}
