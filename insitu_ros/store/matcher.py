"""Matches one image's features against a snapshot of the memory."""

import numpy as np

from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.stage_records import Features, Label, Match
from insitu_ros.store.detection.detector import MAX_RETRIEVED_OBJECTS, InstanceDetector
from insitu_ros.store.detection.proposals import FrameFeatures
from insitu_ros.store.snapshot import MemorySnapshot


class Matcher:
    """Thread-safe, and takes no lock on the memory. Sizes are the original frame's (width, height)."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._checkpoint = checkpoint
        self.detector = InstanceDetector(checkpoint, device) if checkpoint.kind == "detector" else None

    def detect_instances(
        self, snapshot: MemorySnapshot, features: Features, size: tuple[int, int], min_score: float
    ) -> list[Match]:
        frame = FrameFeatures(features)
        objects = snapshot.index.search_top_k(frame.compute_queries(), MAX_RETRIEVED_OBJECTS)
        return self._require_detector().detect_instances(frame, objects, size, min_score)

    def classify_box(
        self, snapshot: MemorySnapshot, features: Features, normalized_box: np.ndarray, min_score: float
    ) -> tuple[tuple[Label, float], ...]:
        """Return the candidates for the object in an xyxy box, best first."""
        frame = FrameFeatures(features)
        objects = snapshot.index.search_top_k(frame.compute_queries(), MAX_RETRIEVED_OBJECTS)
        return self._require_detector().classify_box(frame, objects, normalized_box, min_score)

    def classify_frame(self, snapshot: MemorySnapshot, features: Features, size: tuple[int, int]) -> Match:
        candidates = snapshot.classifier.rank_objects(features)
        return Match((0, 0, *size), np.ones((1, 1), bool), 1.0, features["global_embedding"], candidates)

    def _require_detector(self) -> InstanceDetector:
        self._checkpoint.require_detector()
        assert self.detector is not None
        return self.detector
