"""Templates and the descriptors that hold them."""

from dataclasses import asdict

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import save

from insitu_ros.imaging.boxes import compute_iou
from insitu_ros.store.prototypes import template as templates
from insitu_ros.store.prototypes.descriptor import ObjectDescriptor
from insitu_ros.store.prototypes.template import (
    append_competitor_margins,
    compute_similarity_maps,
    fit_spherical_kmeans,
    fit_template,
    l2_normalize,
)


@pytest.fixture
def mug_patches(masked_views):
    """One view's foreground patches, their weights, and its background patches."""
    view = masked_views["red mug"][0]
    is_foreground = view.mask_fraction > 0.3
    return view.patches[is_foreground], view.mask_fraction[is_foreground], view.patches[view.mask_fraction == 0]


@pytest.fixture
def stacked_templates(taught_objects):
    return np.array([item.descriptor.template for item in taught_objects], np.float32)


def test_l2_normalize_leaves_a_zero_vector_finite():
    assert l2_normalize(np.array([[3.0, 4], [0, 0]])).tolist() == [[0.6, 0.8], [0, 0]]


def test_spherical_kmeans_finds_separate_clusters():
    axes = np.eye(3, 16)
    noise = np.random.default_rng(0).normal(0, 0.1, (60, 16))
    centers = fit_spherical_kmeans(l2_normalize(np.repeat(axes, 20, 0) + noise), 3)
    assert np.diag(centers @ axes.T).min() > 0.98


def test_spherical_kmeans_repeats_centers_if_there_are_too_few_vectors():
    vector = np.array([[0.6, 0.8]])
    assert fit_spherical_kmeans(vector, 3) == pytest.approx(np.repeat(vector, 3, 0))


def test_the_discriminant_solves_the_ridge_regression(mug_patches, moments):
    patches, weights, background = mug_patches
    template = fit_template(patches, weights, background, moments)

    # This background has fewer patches than a round mines, and none resembles the mug, so all are hard negatives.
    assert len(background) < templates.HARD_NEGATIVE_COUNT
    scatter = templates.BACKGROUND_PRIOR_WEIGHT * moments + templates.RIDGE_PENALTY * np.eye(512)
    mean = np.zeros(512)
    for patch, weight in zip(patches, weights / weights.sum(), strict=True):
        scatter += weight * np.outer(patch, patch)
        mean += weight * patch
    for patch in background:
        scatter += templates.HARD_NEGATIVE_WEIGHT / len(background) * np.outer(patch, patch)
    solution = np.linalg.solve(scatter, mean)

    assert template[templates.DISCRIMINANT_ROW] == pytest.approx(solution / (mean @ solution), abs=1e-4)
    assert template[templates.CENTROID_ROW] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)


def test_a_second_instance_in_the_background_is_not_a_negative(mug_patches, moments):
    patches, weights, background = mug_patches
    second_instance = patches[np.argsort(-(patches @ (weights @ patches)))[:5]]
    expected = fit_template(patches, weights, background, moments)
    template = fit_template(patches, weights, np.vstack([background, second_instance]), moments)
    np.testing.assert_allclose(template, expected, atol=1e-5)


def test_a_distractor_in_the_background_gets_a_lower_response(mug_patches, masked_views, moments):
    patches, weights, background = mug_patches
    duck = masked_views["rubber duck"][0]
    distractor = duck.patches[duck.mask_fraction > 0.9]
    without, with_distractor = (
        (distractor @ fit_template(patches, weights, negatives, moments)[templates.DISCRIMINANT_ROW]).mean()
        for negatives in (background, np.vstack([background, distractor]))
    )
    assert abs(with_distractor) < abs(without) / 2


def test_a_template_needs_no_background(mug_patches, moments):
    patches, weights, background = mug_patches
    template = fit_template(patches, weights, background[:0], moments)
    assert np.average(patches @ template[templates.DISCRIMINANT_ROW], weights=weights) == pytest.approx(1, abs=1e-4)
    assert not template[templates.NEGATIVE_PROTOTYPE_ROWS].any()


def test_similarity_maps_and_margins_match_plain_loops(stacked_templates, clutter):
    patches = clutter.patches[::7]
    maps = append_competitor_margins(compute_similarity_maps(stacked_templates, patches))
    assert maps.shape == (3, len(patches), 6)
    for patch_index, patch in enumerate(patches):
        rows = []
        for centroid, discriminant, *prototypes in stacked_templates:
            similarities = [prototype @ patch for prototype in prototypes]
            rows.append([centroid @ patch, 0.7 * discriminant @ patch, max(similarities[:12]), max(similarities[12:])])
        for object_index, own in enumerate(rows):
            others = [row for row in rows if row is not own]
            margins = [max(0, max(row[channel] for row in others) - own[channel] + 0.15) for channel in (1, 2)]
            assert maps[object_index, patch_index] == pytest.approx(own + margins, abs=1e-5)


def test_a_single_object_has_no_competitor_margin(stacked_templates, clutter):
    maps = append_competitor_margins(compute_similarity_maps(stacked_templates[:1], clutter.patches))
    assert not maps[..., 4:].any()


def test_each_discriminant_peaks_on_its_object_in_clutter(taught_objects, stacked_templates, clutter, true_boxes):
    maps = compute_similarity_maps(stacked_templates, clutter.patches)
    row_count, column_count = clutter.grid_shape
    for item, responses in zip(taught_objects, maps[:, templates.DISCRIMINANT_CHANNEL], strict=True):
        row, column = divmod(responses.argmax(), column_count)
        patch_box = np.array([column, row, column + 1, row + 1]) / np.tile([column_count, row_count], 2)
        assert compute_iou(patch_box, true_boxes[item.label.name]) > 0


def test_a_correction_removes_a_view_that_was_taught_by_mistake(masked_views, moments):
    mug = masked_views["red mug"]
    duck = masked_views["rubber duck"][0]
    descriptor = ObjectDescriptor.from_views(np.zeros(0), [*mug, duck], [duck], moments)
    np.testing.assert_allclose(descriptor.view_embeddings, [view.pool_embedding() for view in mug], atol=1e-3)
    np.testing.assert_allclose(descriptor.negative_embeddings, [duck.pool_embedding()], atol=1e-3)
    assert len(descriptor.color_histograms) == len(mug)


def test_a_correction_never_removes_every_view(masked_views, moments):
    views = masked_views["red mug"][:1]
    assert len(ObjectDescriptor.from_views(np.zeros(0), views, views, moments).view_embeddings) == 1


def test_a_descriptor_survives_serialization(taught_objects):
    descriptor = taught_objects[0].descriptor
    restored = ObjectDescriptor.deserialize(descriptor.serialize())
    for name, array in asdict(descriptor).items():
        assert getattr(restored, name).dtype == np.float16
        assert np.array_equal(getattr(restored, name), array)


def test_a_damaged_descriptor_or_one_with_other_fields_is_rejected(taught_objects):
    descriptor = taught_objects[0].descriptor
    with pytest.raises(SafetensorError):
        ObjectDescriptor.deserialize(descriptor.serialize()[:-1])
    with pytest.raises(TypeError):
        ObjectDescriptor.deserialize(save({"template": descriptor.template, "other": descriptor.view_embeddings}))
