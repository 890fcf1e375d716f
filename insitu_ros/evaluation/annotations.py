"""Ground-truth records that all dataset formats are read into, and validated reading of annotation files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from insitu_ros.errors import BadInput
from insitu_ros.names import normalize_name

MAX_COORDINATE_PIXELS = 1e6  # beyond any real image, and small enough that areas cannot overflow
MAX_QUOTED_CHARACTERS = 60  # of an invalid value in an error message

Coordinate = Annotated[float, Field(ge=-MAX_COORDINATE_PIXELS, le=MAX_COORDINATE_PIXELS, allow_inf_nan=False)]
FloatBox = tuple[Coordinate, Coordinate, Coordinate, Coordinate]  # x, y, width, height in pixels
T = TypeVar("T")


@dataclass(frozen=True)
class Annotation:
    name: str
    box: FloatBox | None  # None for an image-level label
    ignore: bool = False  # a crowd or a heavily occluded instance: neither a true nor a false positive
    visible_fraction: float = 1.0


@dataclass(frozen=True)
class AnnotatedImage:
    path: Path
    objects: tuple[Annotation, ...]
    size: tuple[int, int] | None = None  # (width, height), if the annotation file states it


def normalize_label(label: str) -> str:
    """Normalize as an object name, and also collapse inner whitespace, which annotation tools do not preserve."""
    return " ".join(normalize_name(label).split())


def read_json(path: Path, schema: type[T]) -> T:
    """Parse a JSON file as `schema`. Raise `BadInput` with the location of the first mismatch."""
    try:
        return TypeAdapter(schema).validate_python(json.loads(path.read_bytes()))
    except ValidationError as error:
        raise BadInput(f"{path}, {_format_validation_error(error)}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from error
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error


def _format_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    location = "/".join(map(str, details["loc"])) or "the top level"
    message = f"at {location}: {details['msg']}"
    if details["type"] == "missing":
        return message
    return f"{message}, not {repr(details['input'])[:MAX_QUOTED_CHARACTERS]}"
