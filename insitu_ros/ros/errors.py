"""Errors that occur only between nodes. This module imports no ROS, so callers can catch them anywhere."""

from collections.abc import Iterator

from insitu_ros.errors import InsituError


class Unavailable(InsituError):
    """A node is not running, is inactive, stopped during the call, or did not respond before the deadline."""

    code = "UNAVAILABLE"


class Busy(InsituError):
    """The limit on concurrent calls is reached. The request was not executed."""

    code = "BUSY"


class NoCamera(InsituError):
    """No frames arrived from the camera."""

    code = "NO_CAMERA"


class NotSeen(InsituError):
    """`locate` timed out without a detection of the object."""

    code = "NOT_SEEN"


class Ambiguous(InsituError):
    """A detection matches another object equally well, or a `unique` object has several instances."""

    code = "AMBIGUOUS"


def create_error(code: str, message: str) -> InsituError:
    """Return the error for a response's result code. An unknown code gives the base class."""
    for error_class in _walk_class_tree(InsituError):
        if error_class.code == code:
            return error_class(message)
    return InsituError(message)


def _walk_class_tree(root: type[InsituError]) -> Iterator[type[InsituError]]:
    yield root
    for subclass in root.__subclasses__():
        yield from _walk_class_tree(subclass)
