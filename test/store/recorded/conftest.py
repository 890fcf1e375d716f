"""Fixtures on the features that `record_features.py` recorded. None of them runs the encoder network."""

from pathlib import Path

import numpy as np
import pytest

from insitu_ros.network.checkpoint import Checkpoint
from insitu_ros.simulation.scenes import OBJECTS
from insitu_ros.stage_records import Label
from insitu_ros.store.detection.proposals import FrameFeatures
from insitu_ros.store.prototypes.descriptor import MaskedPatches, ObjectDescriptor
from insitu_ros.store.prototypes.faiss_index import IndexedObject


@pytest.fixture(scope="session")
def checkpoint():
    return Checkpoint.read()


@pytest.fixture(scope="session")
def moments(checkpoint):
    return checkpoint.weights["patch_moments"]


@pytest.fixture(scope="session")
def recording():
    """Features by image. The arrays are read-only, since all tests use the same ones."""
    images = {}
    with np.load(Path(__file__).with_name("features.npz")) as archive:
        for key, array in archive.items():
            image, feature = key.split("/")
            array.flags.writeable = False
            images.setdefault(image, {})[feature] = array
    return images


@pytest.fixture(scope="session")
def clutter(recording):
    """A frame with a red mug, a cereal box, a rubber duck and a soup can."""
    return FrameFeatures(recording["clutter"])


@pytest.fixture(scope="session")
def true_boxes(recording):
    """The boxes in that frame by name, xyxy as fractions of the frame."""
    return dict(zip(OBJECTS[:4], recording["clutter"]["boxes"], strict=True))


@pytest.fixture(scope="session")
def close_ups(recording):
    """Three views of each of the first three objects, by name."""
    return {name: [recording[f"{name} {index}"] for index in range(3)] for name in OBJECTS[:3]}


@pytest.fixture(scope="session")
def masked_views(close_ups):
    return {
        name: [MaskedPatches.from_features(features, features["mask_fraction"]) for features in views]
        for name, views in close_ups.items()
    }


@pytest.fixture(scope="session")
def taught_objects(close_ups, masked_views, moments):
    """The mug, the box and the duck, each taught from its first two views. The third view is held out."""
    objects = []
    for object_id, name in enumerate(close_ups, 1):
        global_embeddings = np.array([features["global_embedding"] for features in close_ups[name][:2]])
        descriptor = ObjectDescriptor.from_views(global_embeddings, masked_views[name][:2], [], moments)
        objects.append(IndexedObject(Label(object_id, name, "taught"), descriptor))
    return objects
