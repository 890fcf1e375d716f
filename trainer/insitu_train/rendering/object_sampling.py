"""Samples the set of objects that all images of one episode draw from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from insitu_train.rendering import procedural_meshes, textures
from insitu_train.rendering.meshes import Mesh

Scan = tuple[Mesh, np.ndarray]  # with its BGR texture
# The dominant type of object: none, families of similar packages, or non-convex tools with little color.
Theme = Literal["mixed", "product_families", "tools"]

# Cumulative probabilities of the object types. The remainder are assemblies.
SCAN_CUMULATIVE_PROBABILITY = 0.3
PACKAGE_CUMULATIVE_PROBABILITY = 0.63
VESSEL_CUMULATIVE_PROBABILITY = 0.72
# The probabilities that a theme overrides the sampled type.
THEME_PACKAGE_PROBABILITY = 0.6
THEME_TOOL_PROBABILITY = 0.5

LABELED_PACKAGE_PROBABILITY = 0.85
PLAIN_VESSEL_PROBABILITY = 0.8
TOOL_GRAY_PROBABILITY = 0.6

# The longest side of an object is log-uniform between these.
MIN_SIZE_METERS = 0.07
MAX_SIZE_METERS = 0.24
MAX_TOOLS_THEME_SIZE_METERS = 0.3
LOG_AXIS_SCALE_STD = 0.15  # so that one scan yields many shapes

DUPLICATE_PROBABILITY = 0.12  # of a second, identical instance
VARIANT_PROBABILITY = 0.25  # of another object with the same mesh and a similar texture
MAX_FAMILY_VARIANT_COUNT = 3


@dataclass(frozen=True)
class SceneObject:
    mesh: Mesh  # in meters
    texture: np.ndarray  # BGR uint8
    identity: int  # the index of the first of its identical instances


def sample_objects(
    scans: Sequence[Scan], photos: Sequence[np.ndarray], theme: Theme, object_count: int, rng: np.random.Generator
) -> list[SceneObject]:
    """Mix scans and procedural objects, with identical instances and with variants as hard negatives."""
    objects: list[SceneObject] = []
    unused_scans = [scans[index] for index in rng.permutation(len(scans))]
    max_size = MAX_TOOLS_THEME_SIZE_METERS if theme == "tools" else MAX_SIZE_METERS
    while len(objects) < object_count:
        mesh, texture = _sample_textured_mesh(unused_scans, photos, theme, rng)
        size = np.exp(rng.uniform(np.log(MIN_SIZE_METERS), np.log(max_size)))
        mesh = mesh.scale_to_size(size, np.exp(rng.normal(0, LOG_AXIS_SCALE_STD, 3)))
        objects.append(SceneObject(mesh, texture, identity=len(objects)))
        if rng.random() < DUPLICATE_PROBABILITY and theme != "product_families":
            objects.append(objects[-1])
        for _ in range(_sample_variant_count(theme, rng)):
            variant = textures.generate_texture_variant(texture, photos, rng)
            objects.append(SceneObject(mesh, variant, identity=len(objects)))
    return objects[:object_count]


def _sample_variant_count(theme: Theme, rng: np.random.Generator) -> int:
    if theme == "product_families":
        return int(rng.integers(MAX_FAMILY_VARIANT_COUNT + 1))
    return 1 if rng.random() < VARIANT_PROBABILITY else 0


def _sample_textured_mesh(
    unused_scans: list[Scan], photos: Sequence[np.ndarray], theme: Theme, rng: np.random.Generator
) -> tuple[Mesh, np.ndarray]:
    """Remove a sampled scan from `unused_scans`. When that list is empty, packages replace scans."""
    if theme == "product_families" and rng.random() < THEME_PACKAGE_PROBABILITY:
        return _sample_package(photos, rng)
    type_sample = rng.random()
    if theme == "tools" and rng.random() < THEME_TOOL_PROBABILITY:
        return procedural_meshes.generate_tool(rng), textures.generate_plain_texture(rng, TOOL_GRAY_PROBABILITY)
    if type_sample < SCAN_CUMULATIVE_PROBABILITY and unused_scans:
        mesh, texture = unused_scans.pop()
        channel_shuffled_texture = texture[..., rng.permutation(3)]
        candidates = [texture, channel_shuffled_texture, textures.generate_plain_texture(rng)]
        return mesh, candidates[rng.integers(len(candidates))]
    if type_sample < PACKAGE_CUMULATIVE_PROBABILITY:
        return _sample_package(photos, rng)
    if type_sample < VESSEL_CUMULATIVE_PROBABILITY:
        mesh = procedural_meshes.generate_vessel(rng)
        if rng.random() < PLAIN_VESSEL_PROBABILITY:
            return mesh, textures.generate_plain_texture(rng)
        return mesh, textures.generate_label_texture(photos, rng)
    return procedural_meshes.generate_assembly(rng), textures.generate_plain_texture(rng)


def _sample_package(photos: Sequence[np.ndarray], rng: np.random.Generator) -> tuple[Mesh, np.ndarray]:
    mesh = procedural_meshes.generate_package(rng)
    if rng.random() < LABELED_PACKAGE_PROBABILITY:
        return mesh, textures.generate_label_texture(photos, rng)
    return mesh, textures.generate_plain_texture(rng)
