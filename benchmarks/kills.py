"""Kills a store with SIGKILL at random moments of its work, and checks the memory after each kill.

    python benchmarks/kills.py --kills 200

A job is a few steps of one kind. It is first run to completion, which records the memory after each step. A child
process then runs it, acknowledging each step, until it is killed. The memory must open, and hold exactly what was
recorded after the last acknowledged step or after the next: the same names, kinds, keyframes and descriptors.

The children replay the real encoder's recorded outputs, so that their time goes into the store and not the network.
Half of the kills come at a random moment of a job, and half within milliseconds of the start of a write.
"""

import argparse
import hashlib
import io
import multiprocessing
import random
import shutil
import signal
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from insitu_ros.blas import limit_blas_threads
from insitu_ros.config import Config
from insitu_ros.encoder.encoder import Encoder
from insitu_ros.network.features import EMBEDDING_DIM
from insitu_ros.records import Box
from insitu_ros.simulation.scenes import OBJECTS, Demonstration
from insitu_ros.stage_records import BufferedFrame, Features, Match, TrackSummary
from insitu_ros.store.centroid_store import CentroidStore
from insitu_ros.store.prototypes.template import l2_normalize

FRAME_SIZE = (320, 240)
NAMES = OBJECTS[:4]
STEP_COUNT = len(NAMES)
POLL_SECONDS = 0.0002  # much shorter than a write
MAX_WRITE_DELAY_SECONDS = 0.002  # from the start of a write to a kill that targets it
INSIDE_WRITE = "inside a write"
OUTSIDE_WRITE = "outside a write"

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")  # a plain fork would copy the runtime's held locks
PROCESS_CONTEXT.set_forkserver_preload(["insitu_ros.store.centroid_store"])


class RecordedEncoder:
    """Runs the real encoder once for each image. It is pickled for a child process without that encoder."""

    def __init__(self, encoder: Encoder, frames: Sequence[np.ndarray]) -> None:
        self.fingerprint = encoder.fingerprint
        self._encoder = encoder
        self._frames = frames
        self._features_by_hash: dict[bytes, Features] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_encoder": None}

    def embed_images(self, images: Sequence[np.ndarray]) -> list[Features]:
        hashes = [hashlib.sha256(image.tobytes()).digest() for image in images]
        for image_hash, image in zip(hashes, images, strict=True):
            if image_hash not in self._features_by_hash:
                [self._features_by_hash[image_hash]] = self._encoder.embed_images([image])
        return [self._features_by_hash[image_hash] for image_hash in hashes]

    def get_recent_frames(self, camera: str, first: int = 0, last: int | None = None) -> list[BufferedFrame]:
        return [BufferedFrame(first, 0.0, FRAME_SIZE, self._frames[first])]


@dataclass
class JobInputs:
    frames: list[list[np.ndarray]]  # two for each of NAMES
    boxes: list[list[Box]]
    archive: bytes = b""  # an export of all of NAMES


class MemoryContents(NamedTuple):
    pending_count: int  # objects without a stored descriptor
    objects: list[Any]  # after those have been embedded


def learn_object(store: CentroidStore, inputs: JobInputs, step: int) -> None:
    """Create an object, extend it, replace another's keyframes, and extend a third."""
    name = ["new", "new", NAMES[0], NAMES[1]][step]
    store.learn(name, inputs.frames[-1 - step], inputs.boxes[-1 - step], replace=step == 2)


def forget_object(store: CentroidStore, inputs: JobInputs, step: int) -> None:
    store.forget(NAMES[step])


def rename_object(store: CentroidStore, inputs: JobInputs, step: int) -> None:
    store.rename(NAMES[step], NAMES[step - 1] if step else "renamed")


def import_archive(store: CentroidStore, inputs: JobInputs, step: int) -> None:
    store.import_objects(io.BytesIO(inputs.archive), ["merge", "rename", "replace", "merge"][step])


def discover_object(store: CentroidStore, inputs: JobInputs, step: int) -> None:
    """Show an unknown track from several sides until it is discovered. The third object evicts the first."""
    rng = np.random.default_rng(step)
    objects_before = store.list_objects()
    mean_embedding = l2_normalize(rng.normal(size=EMBEDDING_DIM))
    for hit_count in range(2, 30):
        embedding = l2_normalize(mean_embedding + 0.45 * l2_normalize(rng.normal(size=EMBEDDING_DIM)))
        match = Match(inputs.boxes[step][0], np.ones((1, 1), bool), 1.0, embedding.astype(np.float32), ())
        store.process_track_summaries([TrackSummary(step, "", step, hit_count, match, None, hit_count)])
        store.synchronize()
        if store.list_objects() != objects_before:
            return


def embed_pending_object(store: CentroidStore, inputs: JobInputs, step: int) -> None:
    store.synchronize(max_count=1)


Job = Callable[[CentroidStore, JobInputs, int], None]
JOBS: dict[str, Job] = {
    "learn": learn_object,
    "forget": forget_object,
    "rename": rename_object,
    "import": import_archive,
    "discovery": discover_object,
    "re-embedding": embed_pending_object,
}


def open_store(path: Path, encoder: RecordedEncoder) -> closing[CentroidStore]:
    config = Config(memory=str(path), device="cpu", quality="fast", max_discovered=2)
    return closing(CentroidStore(config, encoder, encoder))


@limit_blas_threads()
def run_child(job: Job, path: Path, encoder: RecordedEncoder, inputs: JobInputs, parent: Connection) -> None:
    """Run the job, and send the number of completed steps before the first and after each."""
    with open_store(path, encoder) as store:
        for step in range(STEP_COUNT):
            parent.send(step)
            job(store, inputs, step)
        parent.send(STEP_COUNT)


def read_memory(path: Path, encoder: RecordedEncoder) -> MemoryContents:
    with open_store(path, encoder) as store:
        pending_count = store.synchronize(max_count=0)
        store.synchronize()
        database = store.database
        with database.transaction() as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert not connection.execute("PRAGMA foreign_key_check").fetchall()
        objects = [
            (entry, database.read_keyframes_by_id(entry.id), database.read_descriptor(entry.id, encoder.fingerprint))
            for entry in database.list_entries()
        ]
    return MemoryContents(pending_count, objects)


class Trial:
    """One job, with the memory's expected contents after each of its steps."""

    def __init__(self, job: Job, taught_path: Path, encoder: RecordedEncoder, inputs: JobInputs) -> None:
        self._job = job
        self._encoder = encoder
        self._inputs = inputs
        self._initial_path = shutil.copy(taught_path, taught_path.with_name("initial.db"))
        self._path = taught_path.with_name("killed.db")
        self._journal_path = taught_path.with_name("killed.db-journal")
        self._job_seconds = 2.0  # an estimate, corrected whenever a child finishes
        if job is embed_pending_object:
            with closing(sqlite3.connect(self._initial_path)) as connection, connection:
                connection.execute("UPDATE descriptions SET fingerprint = 'an earlier model'")
        self._expected_contents = self._record_contents()

    def kill_and_check(self, rng: random.Random, targets_write: bool) -> str:
        """Return where the kill fell. One that comes after the last step does not count, and is repeated."""
        completed_count = STEP_COUNT
        while completed_count == STEP_COUNT:
            completed_count = self._run_until_killed(rng, targets_write)
        was_writing = self._journal_path.exists()
        actual = read_memory(self._path, self._encoder)
        acknowledged, following = self._expected_contents[completed_count : completed_count + 2]
        assert actual.objects in (acknowledged.objects, following.objects), (
            f"{self._job.__name__}: wrong contents after {completed_count} acknowledged steps"
        )
        if actual.objects == acknowledged.objects:
            assert actual.pending_count <= acknowledged.pending_count, "an acknowledged descriptor was lost"
        return INSIDE_WRITE if was_writing else OUTSIDE_WRITE

    def _record_contents(self) -> list[MemoryContents]:
        reference_path = Path(shutil.copy(self._initial_path, self._path.with_name("reference.db")))

        def read_copy() -> MemoryContents:
            return read_memory(Path(shutil.copy(reference_path, self._path)), self._encoder)

        contents = [read_copy()]
        with open_store(reference_path, self._encoder) as store:
            for step in range(STEP_COUNT):
                self._job(store, self._inputs, step)
                contents.append(read_copy())
                assert contents[-1] != contents[-2], f"step {step} of {self._job.__name__} changed nothing"
        return contents

    def _run_until_killed(self, rng: random.Random, targets_write: bool) -> int:
        """Return the number of steps that the child acknowledged."""
        self._journal_path.unlink(missing_ok=True)
        shutil.copy(self._initial_path, self._path)
        receiver, sender = PROCESS_CONTEXT.Pipe(duplex=False)
        child = PROCESS_CONTEXT.Process(
            target=run_child, args=(self._job, self._path, self._encoder, self._inputs, sender)
        )
        child.start()
        sender.close()
        completed_count = receiver.recv()
        start = time.monotonic()
        deadline = start + rng.uniform(0, self._job_seconds)
        target_step = rng.randrange(STEP_COUNT)
        while completed_count < STEP_COUNT:
            if targets_write and completed_count >= target_step and self._journal_path.exists():
                time.sleep(rng.uniform(0, MAX_WRITE_DELAY_SECONDS))
                break
            if not targets_write and time.monotonic() > deadline:
                break
            if receiver.poll(POLL_SECONDS):
                completed_count = receiver.recv()
        child.kill()
        child.join()
        with receiver, suppress(EOFError):
            while True:
                completed_count = receiver.recv()
        if completed_count == STEP_COUNT:
            self._job_seconds = time.monotonic() - start
        else:
            assert child.exitcode == -signal.SIGKILL
        return completed_count


@limit_blas_threads()
def run_trials(kill_count: int, seed: int, real_encoder: Encoder) -> dict[str, Counter[str]]:
    """Count where each job's kills fell. Raise AssertionError at the first memory that is wrong."""
    clips = [list(Demonstration(name, size=FRAME_SIZE).film(2, fps=1)) for name in NAMES]
    inputs = JobInputs(
        frames=[[shot.image for shot in clip] for clip in clips],
        boxes=[[shot.ground_truth[0].box for shot in clip] for clip in clips],
    )
    encoder = RecordedEncoder(real_encoder, [frames[0] for frames in inputs.frames])
    rng = random.Random(seed)
    counts = {}
    with tempfile.TemporaryDirectory() as directory:
        taught_path = Path(directory, "taught.db")
        archive = io.BytesIO()
        with open_store(taught_path, encoder) as store:
            for name, frames, boxes in zip(NAMES, inputs.frames, inputs.boxes, strict=True):
                store.learn(name, frames, boxes)
            store.export_objects(archive)
        inputs.archive = archive.getvalue()
        for job_index, (name, job) in enumerate(JOBS.items()):
            trial = Trial(job, taught_path, encoder, inputs)
            job_kill_count = len(range(job_index, kill_count, len(JOBS)))
            counts[name] = Counter(trial.kill_and_check(rng, index % 2 == 0) for index in range(job_kill_count))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name, counts in run_trials(arguments.kills, arguments.seed, Encoder(Config())).items():
        print(f"{name}: {counts.total()} kills, {counts[INSIDE_WRITE]} {INSIDE_WRITE}")
    print(f"The memory was intact after each of {arguments.kills} kills.")


if __name__ == "__main__":
    main()
