"""The connection to the memory's SQLite file: transactions, lock timeouts, external changes and error messages."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from insitu_ros.errors import MemoryLocked, StorageError
from insitu_ros.store.persistence import schema

DEFAULT_LOCK_TIMEOUT_SECONDS = 30.0
LOCK_RETRY_SECONDS = 0.01  # SQLite cannot notify a process when a lock is released
TIMESTAMP_RESOLUTION_NS = 50_000_000  # two writes this close together may leave the same file timestamps

CONNECTION_PRAGMAS = (
    f"page_size = {schema.PAGE_SIZE_BYTES}",
    "foreign_keys = ON",
    "secure_delete = ON",
    "synchronous = EXTRA",  # a commit is the journal's deletion, which only EXTRA makes durable across a power cut
    "trusted_schema = OFF",
)
NOT_A_MEMORY = "is not an insitu_ros memory"
DAMAGED = "is damaged or cut short"
CAUSES_BY_SQLITE_MESSAGE = {  # Python 3.10 does not expose SQLite's error codes
    "not a database": NOT_A_MEMORY,
    "malformed": DAMAGED,
    "readonly": "is read-only, or its directory is, or it was moved while open",
    "unable to open": "cannot be opened: this user needs read access to it, and write access to its directory to write",
    "is full": "cannot be changed, because the disk is full",
    "I/O error": "is on a disk that is full or failing",
}

_lock_timeout_seconds = ContextVar("lock_timeout_seconds", default=DEFAULT_LOCK_TIMEOUT_SECONDS)


@contextmanager
def limit_lock_timeout(seconds: float) -> Iterator[None]:
    """Make this thread's transactions raise `MemoryLocked` after waiting `seconds` for a lock."""
    token = _lock_timeout_seconds.set(seconds)
    try:
        yield
    finally:
        _lock_timeout_seconds.reset(token)


class FileSignature(NamedTuple):
    """File metadata that changes with every write, copy or replacement."""

    inode: int
    size: int
    change_time_ns: int


class MemoryFile:
    """One connection, shared by all threads. A thread that waits for another process does not block the other threads.

    It uses the rollback journal instead of a write-ahead log: a memory is then always a single file that can be copied
    or read from a read-only directory, and erased data stays in no log.

    Nothing but SQLite may open the file in this process, since closing any descriptor of it drops the POSIX locks.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.generation = 0  # increases whenever something other than this connection has changed the file
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._signature: FileSignature | None = None  # as of this connection's last transaction
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not self.path.is_file():
                raise StorageError(f"The memory must be a file, and {self.path} is a directory or a device")
            with self._translate_errors():
                self._connection = self._connect()
        except (OSError, ValueError) as error:
            raise StorageError(f"The memory {self.path} cannot be created or opened ({error})") from error
        try:
            self._create_schema_if_empty()
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run an atomic transaction. A nested one is part of the outer one."""
        with self._translate_errors():
            for _ in self._retry_until_timeout():
                if not self._lock.acquire(timeout=LOCK_RETRY_SECONDS):
                    continue
                try:
                    self.require_open()
                    if self._connection.in_transaction:
                        yield self._connection
                        return
                    try:  # BEGIN is inside: if Ctrl-C left it open, no later change would ever be committed
                        if self._try_to_begin(write):
                            yield self._connection
                            self._commit(write)
                            return
                    finally:
                        self._connection.rollback()
                finally:
                    self._lock.release()

    def read_signature(self) -> FileSignature | None:
        """Return None if the file is missing or unreachable. This uses neither SQLite nor a lock."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        return FileSignature(status.st_ino, status.st_size, status.st_ctime_ns)

    def read_stable_signature(self) -> FileSignature | None:
        """Like `read_signature`, but None also while another write could leave the signature unchanged."""
        signature = self.read_signature()
        if signature and abs(time.time_ns() - signature.change_time_ns) < TIMESTAMP_RESOLUTION_NS:
            return None
        return signature

    def require_open(self) -> None:
        if self._is_closed.is_set():
            raise StorageError(f"The memory {self.path} has been closed")

    def close(self) -> None:
        """Wait for a running transaction. Threads that are waiting for a lock fail at once."""
        self._is_closed.set()
        with self._lock:
            self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        # No busy timeout: SQLite would sleep while this thread holds `_lock`, and could not be interrupted.
        return sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)

    def _create_schema_if_empty(self) -> None:
        with self.transaction():
            is_empty = not self._read_size()
        if is_empty:
            with self.transaction(write=True) as connection:
                if not self._read_size():  # another process may have created it meanwhile
                    for statement in schema.CREATE_STATEMENTS:
                        connection.execute(statement)
        self.generation = 1

    def _read_size(self) -> int:
        signature = self.read_signature()
        return signature.size if signature else 0

    def _try_to_begin(self, write: bool) -> bool:
        """Begin a transaction and take its file lock. Return False if another connection holds that lock."""
        signature = self.read_signature()
        # A file that is missing stays readable through the open connection, so its objects can still be exported.
        has_changed = signature is not None and signature != self._signature
        if has_changed:  # SQLite would go on reading a replaced file, and may keep cached pages of an overwritten one
            connection = self._connect()
            self._connection.close()
            self._connection = connection
            if not all(self._try_to_execute(f"PRAGMA {pragma}") for pragma in CONNECTION_PRAGMAS):
                return False
        # A plain BEGIN takes no lock until the first read.
        if not all(map(self._try_to_execute, ["BEGIN IMMEDIATE" if write else "BEGIN", "PRAGMA schema_version"])):
            return False
        if has_changed:
            self._validate_format()
            self._signature = signature
            if self.generation:
                self.generation += 1
        return True

    def _commit(self, write: bool) -> None:
        for _ in self._retry_until_timeout():  # a write must wait for the readers of other processes
            if self._try_to_execute("COMMIT"):
                break
        signature = self.read_signature() if write else None
        if signature and self._signature and signature.inode == self._signature.inode:
            self._signature = signature

    def _validate_format(self) -> None:
        size = self._read_size()
        if not size:
            if self.generation:  # truncated while open, as at the start of a copy onto it
                raise StorageError(f"The memory {self.path} {DAMAGED}")
            return
        application_id, version, page_size = (
            self._connection.execute(f"PRAGMA {key}").fetchone()[0]
            for key in ("application_id", "user_version", "page_size")
        )
        if application_id != schema.APPLICATION_ID:
            raise StorageError(f"{self.path} {NOT_A_MEMORY}")
        if version > schema.FORMAT_VERSION:
            raise StorageError(
                f"{self.path} is from a newer insitu_ros (format {version}; this one reads {schema.FORMAT_VERSION})"
            )
        if size % page_size:  # SQLite would read the missing part of the last page as zeros
            raise StorageError(f"The memory {self.path} {DAMAGED}")

    def _try_to_execute(self, statement: str) -> bool:
        try:
            self._connection.execute(statement).fetchall()
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                return False
            raise
        return True

    def _retry_until_timeout(self) -> Iterator[None]:
        """Yield once for each attempt to take a lock, and then raise `MemoryLocked`."""
        timeout = _lock_timeout_seconds.get()
        deadline = time.monotonic() + timeout
        yield
        while time.monotonic() < deadline:
            self._is_closed.wait(LOCK_RETRY_SECONDS)
            self.require_open()
            yield
        raise MemoryLocked(f"The memory {self.path} is held by another process or call (waited {timeout:g} s)")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            causes = (cause for message, cause in CAUSES_BY_SQLITE_MESSAGE.items() if message in str(error))
            raise StorageError(f"The memory {self.path} {next(causes, 'cannot be used')} ({error})") from error
