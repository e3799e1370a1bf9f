"""Keeps the paths of this machine, and credentials, out of the settings that an output states."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from reloom.storage.urls import is_url, without_credentials

_ABSOLUTE_PATH = re.compile(r"(?:file://)?(?:/|~/|[A-Za-z]:[/\\]|\\\\)(?:[^/\\\n]+[/\\])+([^/\\\n]+)[/\\]?")
_SECRET = re.compile(
    r"(?i).*(?:^|_)(?:secret|password|passwd|api_?key|access_key|credentials?)(?:_.*)?"
    r"|(?:hf_|hub_|auth_|use_auth_|access_|api_|session_|aws_session_|wandb_)?token"
)
# Whatever these look like, they are the model's text.
_TEXT = re.compile(r"label|_tokens?$|added_tokens|template|prompt|prefix")


def without_private(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves only the last part of each absolute path. A tokenizer finds its `*_file` by itself, so those go."""
    return {
        key: value if _TEXT.search(str(key)) else _public(value)
        for key, value in config.items()
        if not (
            isinstance(value, str)
            and (
                _SECRET.fullmatch(str(key))
                or (str(key).endswith("_file") and _ABSOLUTE_PATH.fullmatch(value))
            )
        )
    }


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return without_private(value)
    if isinstance(value, list):
        return list(map(_public, value))
    if isinstance(value, str) and (path := _ABSOLUTE_PATH.fullmatch(value)):
        return path[1]
    return without_credentials(value) if is_url(value) else value


def paths_in(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from paths_in(value)
        elif isinstance(value, str) and _ABSOLUTE_PATH.fullmatch(value) and not _TEXT.search(str(key)):
            yield key, value
