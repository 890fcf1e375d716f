"""Parsers of option values, for argparse's `type`. argparse prefixes their error messages with the option's name."""

import math
from argparse import ArgumentTypeError

MAX_PORT = 65535


def parse_non_negative_float(text: str) -> float:
    value = _parse_float(text)
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"must be 0 or more, not {text}")
    return value


def parse_positive_float(text: str) -> float:
    value = _parse_float(text)
    if not 0 < value < math.inf:
        raise ArgumentTypeError(f"must be more than 0, not {text}")
    return value


def parse_port(text: str) -> int:
    try:
        port = int(text)
    except ValueError:
        raise ArgumentTypeError(f"must be an integer, not {text!r}") from None
    if not 0 <= port <= MAX_PORT:
        raise ArgumentTypeError(f"must be from 0 to {MAX_PORT}, not {text}")
    return port


def parse_box(text: str) -> tuple[int, int, int, int]:
    """Parse xywh in pixels, separated by commas or spaces."""
    try:
        x, y, width, height = (round(float(part)) for part in text.replace(",", " ").split())
    except (ValueError, OverflowError):
        raise ArgumentTypeError(f"must be four numbers of pixels, X,Y,WIDTH,HEIGHT, not {text!r}") from None
    return x, y, width, height


def parse_alias(text: str) -> tuple[str, str]:
    """Parse `LABEL=NAME` into (label, name)."""
    label, _, name = text.partition("=")
    if not label or not name:
        raise ArgumentTypeError(f"must be LABEL=NAME, not {text!r}")
    return label, name


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"must be a number, not {text!r}") from None
