"""Tells URLs from paths, and keeps their credentials out of what reloom prints and stores."""

import re

_URL = re.compile(r"([a-z][a-z0-9+.-]*::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# A secret key may hold a slash, and is often pasted unescaped. `host:8000/run@2` is no password.
_USER = re.compile(r"(?<=://)(?:[^/\s]*|[^/:@\s]+:(?![0-9]+/|:)[^@\s]*)@")
_QUERY = re.compile(r"(://[^?\s]*)\?(?:(?!::)[^\s'\"])*")


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def without_credentials(text: str) -> str:
    """Gives `text` with the user, password and query of each URL in it left out."""
    return _QUERY.sub(r"\1", _USER.sub("", text))
