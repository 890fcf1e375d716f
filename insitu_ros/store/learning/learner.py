"""Stores the keyframes of a demonstration or a correction."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from insitu_ros.config import Config
from insitu_ros.errors import Cancelled
from insitu_ros.names import normalize_name
from insitu_ros.records import Lesson
from insitu_ros.stage_records import Features, Label
from insitu_ros.store.descriptor_cache import DescriptorCache
from insitu_ros.store.matcher import Matcher
from insitu_ros.store.persistence.database import Database
from insitu_ros.store.persistence.keyframe import Keyframe
from insitu_ros.store.prototypes.extractor import DescriptorExtractor

MAX_PROBED_KEYFRAME_COUNT = 3  # matched against the memory to find similar objects; each costs one detection


class Learner:
    def __init__(
        self, database: Database, cache: DescriptorCache, extractor: DescriptorExtractor, matcher: Matcher
    ) -> None:
        self._database = database
        self._cache = cache
        self._extractor = extractor
        self._matcher = matcher

    def add_positive_keyframes(
        self,
        name: str,
        keyframes: list[Keyframe],
        features_by_jpeg: Mapping[bytes, Features],
        *,
        replace: bool,
        min_score: float,
        is_cancelled: Callable[[], bool] | None = None,
        track_label: Label | None = None,
    ) -> Lesson:
        """Store the keyframes with the new descriptor, and absorb the discovered objects that they are recognized as.

        `features_by_jpeg` has the network outputs that exist already. `track_label` is the label under which the
        object was being tracked. All inference precedes the one write transaction.
        """
        with self._database.transaction():
            is_extension = not replace and self._database.find_entry(name) is not None
            all_keyframes = (self._database.read_keyframes(name) if is_extension else []) + keyframes
        descriptor = self._extractor.compute_descriptor(all_keyframes, features_by_jpeg)
        # Absorbing deletes an object, so a low `min_score` does not make it easier.
        similar_labels = self._find_similar_objects(keyframes, features_by_jpeg, max(min_score, Config.min_score))
        if track_label:
            similar_labels.append(track_label)
        similar_labels = [label for label in similar_labels if normalize_name(label.name) != normalize_name(name)]

        absorbed_names = []
        with self._database.transaction(write=True):
            if is_cancelled and is_cancelled():
                raise Cancelled(f'Teaching "{name}" was cancelled, and nothing was stored')
            entry = self._database.add_keyframes(name, keyframes, replace=replace)
            if self._database.read_keyframes(name) == all_keyframes:  # otherwise another writer added some meanwhile
                content = self._database.read_content_version(entry.id)
                fingerprint = self._extractor.checkpoint.fingerprint
                self._database.save_descriptor(entry.id, content, fingerprint, descriptor.serialize())
            for label in similar_labels:
                similar = self._database.find_entry(label.name)
                if similar and similar.kind == "discovered":
                    self._database.delete_object(similar.name, successor=entry.id)
                    absorbed_names.append(similar.name)

        looks_like = next((label.name for label in similar_labels if label.kind == "taught"), None)
        thumbnails = tuple(keyframe.encode_thumbnail() for keyframe in keyframes)
        return Lesson(entry, thumbnails, looks_like, tuple(absorbed_names))

    def add_negative_keyframes(self, name: str, keyframes: Sequence[Keyframe]) -> None:
        """Store keyframes whose masked object is not `name`."""
        negatives = [replace(keyframe, negative=True, boxed=True) for keyframe in keyframes]
        with self._database.transaction(write=True):
            self._database.add_keyframes(name, negatives, self._database.get_entry(name).kind)

    def _find_similar_objects(
        self, keyframes: Sequence[Keyframe], features_by_jpeg: Mapping[bytes, Features], min_score: float
    ) -> list[Label]:
        """Return the objects whose mean score on the keyframes is `min_score` or more, best first."""
        self._cache.refresh()
        snapshot = self._cache.snapshot
        probes = keyframes[:: math.ceil(len(keyframes) / MAX_PROBED_KEYFRAME_COUNT)]
        mean_scores: dict[Label, float] = defaultdict(float)
        for keyframe in probes:
            if self._matcher.detector is None:
                embedding = self._extractor.embed_whole_frame(keyframe)
                candidates = snapshot.classifier.rank_objects({"global_embedding": embedding})
            else:
                features = features_by_jpeg.get(keyframe.jpeg)
                if features is None:
                    [features] = self._extractor.embed_scenes([keyframe.decode_image()])
                box = keyframe.compute_normalized_box()
                candidates = self._matcher.classify_box(snapshot, features, box, min_score)
            for label, score in candidates:
                mean_scores[label] += score / len(probes)
        ranked = sorted(mean_scores, key=lambda label: -mean_scores[label])
        return [label for label in ranked if mean_scores[label] >= min_score]
