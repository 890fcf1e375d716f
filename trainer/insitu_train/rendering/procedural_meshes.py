"""Random meshes of household objects. Lengths are relative: the caller scales each mesh to meters."""

import numpy as np
from scipy.spatial.transform import Rotation

from insitu_train.rendering.meshes import (
    Mesh,
    create_cube,
    create_cylinder,
    create_sphere,
    create_torus,
    merge_meshes,
    revolve_profile,
)

# Cumulative probabilities of the package types. The remainder are bottles.
BOX_CUMULATIVE_PROBABILITY = 0.45
CAN_CUMULATIVE_PROBABILITY = 0.7

MIN_HEIGHT_FOR_HANDLE = 1.2  # in rim radii; a lower vessel is a bowl
HANDLE_PROBABILITY = 0.7

SLENDER_ASSEMBLY_PROBABILITY = 0.35  # that all parts are elongated
SLENDER_PART_PROBABILITY = 0.25  # that one part of any other assembly is
SLENDER_AXIS_SCALES = (0.4, 0.4, 1.8)

LOOP_PROBABILITY = 0.25  # that an appendage of a tool is a loop instead of a rod
KNOB_PROBABILITY = 0.6  # that a rod ends in a knob
RECOLORED_APPENDAGE_PROBABILITY = 0.5

# A part maps to a small window of the texture, so that it has about one color. Both are in texture coordinates.
PART_UV_SCALE = 0.1
MAX_PART_UV_OFFSET = 0.8


def generate_package(rng: np.random.Generator) -> Mesh:
    """Return a box, a can or a bottle."""
    type_sample = rng.random()
    if type_sample < BOX_CUMULATIVE_PROBABILITY:
        side_lengths = rng.uniform([0.15, 0.4, 0.5], [0.6, 1, 1.2])
        return create_cube().scale_to_size(1, side_lengths)
    if type_sample < CAN_CUMULATIVE_PROBABILITY:
        aspect_ratio = np.exp(rng.uniform(-1, 1))
        return create_cylinder().scale_to_size(1, np.array([1, 1, aspect_ratio]))
    return _generate_bottle(rng)


def _generate_bottle(rng: np.random.Generator) -> Mesh:
    neck_radius = rng.uniform(0.2, 0.7)
    cap_radius = neck_radius + 0.08
    shoulder_height = rng.uniform(0.5, 0.8)
    waist_radius = rng.uniform(0.8, 1.05)
    exponent = rng.choice([2, 3, 6])
    axis_scales = rng.uniform([0.5, 1, 3], [1, 1, 7])
    radii = np.array([0, 0.9, 1, waist_radius, 1, neck_radius, neck_radius, cap_radius, cap_radius, 0])
    heights = np.array([0, 0, 0.04, shoulder_height / 2, shoulder_height, 0.87, 0.9, 0.9, 1, 1])
    return revolve_profile(radii, heights, exponent).scale_to_size(1, axis_scales)


def generate_vessel(rng: np.random.Generator) -> Mesh:
    """Return an open bowl, pot or mug with a rim radius of 1."""
    base_radius = rng.uniform(0.45, 1.05)
    height = np.exp(rng.uniform(-0.7, 1.2))
    middle_radius = (base_radius + 1) / 2 + rng.uniform(0, 0.2)
    wall_thickness = 0.07
    outer_radii = [base_radius, middle_radius, 1]
    inner_radii = [0.93, middle_radius - wall_thickness, base_radius - wall_thickness]
    radii = np.array([0, *outer_radii, *inner_radii, 0])
    heights = height * np.array([0, 0, 0.5, 1, 1, 0.5, 0.06, 0.06])
    parts = [revolve_profile(radii, heights)]
    if height > MIN_HEIGHT_FOR_HANDLE and rng.random() < HANDLE_PROBABILITY:
        handle = create_torus(tube_radius=0.2)
        handle_scales = np.array([0.5, 0.6, height * 0.3])
        handle_center = np.array([middle_radius + 0.35, 0, height / 2])
        vertices = Rotation.from_euler("x", np.pi / 2).apply(handle.vertices) * handle_scales + handle_center
        parts.append(Mesh(vertices, handle.uv * PART_UV_SCALE, handle.faces))
    return merge_meshes(parts)


def generate_assembly(rng: np.random.Generator) -> Mesh:
    """Return a toy-like union of primitives, each attached near a vertex of an earlier one."""
    is_slender = rng.random() < SLENDER_ASSEMBLY_PROBABILITY
    depth_scale = rng.choice([1, 1, 0.3])
    part_count = rng.integers(2, 8)
    sphere = create_sphere()
    primitives = [sphere, sphere, create_cylinder(), create_cylinder(exponent=5), create_cube(), create_torus(0.25)]
    parts: list[Mesh] = []
    for _ in range(part_count):
        primitive = primitives[rng.integers(len(primitives))]
        axis_scales = rng.uniform(0.35, 1, 3)
        if parts:
            relative_size = rng.uniform(0.4, 0.9)
            axis_scales = axis_scales * relative_size
        if is_slender or rng.random() < SLENDER_PART_PROBABILITY:
            axis_scales = axis_scales * SLENDER_AXIS_SCALES
        vertices = primitive.vertices * axis_scales
        if parts:
            vertices = Rotation.random(random_state=rng).apply(vertices)
            parent = parts[rng.integers(len(parts))]
            attachment_point = rng.choice(parent.vertices) * 0.9
            vertices = vertices + attachment_point
        uv = primitive.uv * PART_UV_SCALE + rng.uniform(0, MAX_PART_UV_OFFSET, 2)
        parts.append(Mesh(vertices, uv, primitive.faces))
    return merge_meshes(parts).scale_to_size(1, np.array([1, depth_scale, 1]))


def generate_tool(rng: np.random.Generator) -> Mesh:
    """Return a non-convex object: a body with appendages that resemble handles, spouts or legs."""
    body_scales = rng.uniform(0.25, 0.8) * rng.uniform(0.6, 1.4, 3)
    bodies = [create_sphere(), create_cylinder(), create_cylinder(exponent=4), generate_vessel(rng).scale_to_size(2)]
    body = bodies[rng.integers(len(bodies))]
    body_uv_scale = 0.25
    parts = [Mesh(body.vertices * body_scales, body.uv * body_uv_scale, body.faces)]
    appendage_count = rng.integers(1, 5)
    for _ in range(appendage_count):
        parts += _generate_appendage(body_scales, rng)
    return merge_meshes(parts).scale_to_size(1)


def _generate_appendage(body_scales: np.ndarray, rng: np.random.Generator) -> list[Mesh]:
    """Return a loop, a rod, or a rod and its knob, pointing away from the body along about the x or z axis."""
    pitch = rng.integers(4) * np.pi / 2 + rng.normal(0, 0.3)
    roll = rng.normal(0, 0.3)
    rotation = Rotation.from_euler("yx", [pitch, roll])
    origin = rng.uniform(-0.5, 0.5, 3) * body_scales
    half_length = rng.uniform(0.4, 0.9)

    def attach_part(primitive: Mesh, vertices: np.ndarray) -> Mesh:
        uv = primitive.uv * PART_UV_SCALE
        uv_offset = rng.uniform(0, MAX_PART_UV_OFFSET, 2)
        if rng.random() < RECOLORED_APPENDAGE_PROBABILITY:
            uv = uv + uv_offset
        return Mesh(origin + rotation.apply(vertices), uv, primitive.faces)

    if rng.random() < LOOP_PROBABILITY:
        loop = create_torus(tube_radius=rng.uniform(0.1, 0.2))
        x, y, z = loop.vertices.T
        upright_vertices = np.column_stack([x, -z, y])
        loop_scale = 0.7
        loop_center = np.array([0, 0, half_length * loop_scale])
        return [attach_part(loop, upright_vertices * half_length * loop_scale + loop_center)]

    rod = create_cylinder(exponent=rng.choice([2, 4]))
    knobs = [create_sphere(), create_cylinder(exponent=4)]
    knob = knobs[rng.integers(len(knobs))]
    rod_radius = rng.uniform(0.07, 0.28)
    parts = [attach_part(rod, rod.vertices * [rod_radius, rod_radius, half_length] + [0, 0, half_length])]
    if rng.random() < KNOB_PROBABILITY:
        knob_scales = rng.uniform(0.15, 0.5, 3)
        parts.append(attach_part(knob, knob.vertices * knob_scales + [0, 0, 2 * half_length]))
    return parts
