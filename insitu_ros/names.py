"""Validation and normalization of object names."""

import unicodedata
from typing import Any

from insitu_ros.config import LIMITS
from insitu_ros.errors import BadInput, TooLarge

# Unicode general categories.
FORBIDDEN_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}  # controls, surrogates, line and paragraph separators
INVISIBLE_CATEGORIES = {"Zs", "Cf"}  # spaces and format characters


def validate_name(name: Any) -> None:
    """Raise `BadInput` unless `name` is one non-blank line of text within the length limit."""
    if not isinstance(name, str):
        raise BadInput(f"An object's name must be text, not {type(name).__name__}")
    if len(name) > LIMITS.name_characters:
        raise TooLarge(f"A name of {len(name)} characters is past the limit of {LIMITS.name_characters}")
    categories = set(map(unicodedata.category, name))
    if categories & FORBIDDEN_CATEGORIES:
        raise BadInput(f"The name {name!r} holds a line break, a control character or a byte that is not text")
    if categories <= INVISIBLE_CATEGORIES:
        raise BadInput(f"An object needs a name that is not blank, not {name!r}")


def normalize_name(name: str) -> str:
    """Return the key by which names are compared: NFC, without outer whitespace. Names are stored as typed."""
    return unicodedata.normalize("NFC", name).strip()
