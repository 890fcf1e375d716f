"""The public exceptions. Each has the result code that a ROS response gives for it."""


class InsituError(Exception):
    """A failure whose message names its cause and is fit to show to a user."""

    code = "FAILED"


class BadInput(InsituError, ValueError):
    """A frame, box, name, file or setting is invalid."""

    code = "BAD_INPUT"


class TooLarge(BadInput):
    """Input is past a limit in `config.LIMITS`."""

    code = "TOO_LARGE"


class NoSuchObject(InsituError, LookupError):
    code = "NO_SUCH_OBJECT"


class NameTaken(InsituError):
    code = "NAME_TAKEN"


class NothingShown(InsituError):
    """A demonstration holds no object to learn."""

    code = "NOTHING_SHOWN"


class NoSuchTrack(InsituError, LookupError):
    code = "NO_SUCH_TRACK"


class StorageError(InsituError):
    """The memory file cannot be read or written. It is left as it was."""

    code = "STORAGE_ERROR"


class MemoryLocked(StorageError):
    """Another process or thread held the memory's lock until the timeout."""


class MemoryUnreadable(StorageError):
    """The memory file was deleted or damaged while open. The objects that are already loaded are still detected."""


class ModelError(InsituError):
    """The model cannot be loaded, cannot run on the chosen device, or cannot do what was asked."""

    code = "MODEL_ERROR"


class Cancelled(InsituError):
    """The caller cancelled before anything was stored."""

    code = "CANCELLED"
