"""Whole-frame classification."""

from dataclasses import replace

import numpy as np
import pytest

from insitu_ros.stage_records import Label
from insitu_ros.store.detection import classifier as classification
from insitu_ros.store.detection.calibration import predict_probability
from insitu_ros.store.detection.classifier import GLOBAL_FEATURE_COUNT, Classifier, GlobalScoreFeatures


@pytest.fixture(scope="module")
def classifier(checkpoint, taught_objects):
    return Classifier(checkpoint, taught_objects)


def test_a_held_out_view_is_classified_as_its_object(classifier, close_ups):
    for name, views in close_ups.items():
        labels, scores = zip(*classifier.rank_objects(views[2]), strict=True)
        assert labels[0].name == name
        assert scores[0] > 0.5 > scores[1] >= scores[2]


def test_an_untaught_object_scores_low(checkpoint, taught_objects, close_ups):
    [(_, score), _] = Classifier(checkpoint, taught_objects[:2]).rank_objects(close_ups["rubber duck"][2])
    assert score < 0.1


def test_global_score_features_match_a_mahalanobis_cosine(classifier, taught_objects, close_ups):
    views = [item.descriptor.global_embeddings.astype(float) for item in taught_objects]
    centroids = [embeddings.mean(0) for embeddings in views]
    scatter = np.eye(768) * classification.PRIOR_VIEW_COUNT * classification.PRIOR_SQUARED_DISTANCE / 768
    for embeddings, centroid in zip(views, centroids, strict=True):
        for embedding in embeddings:
            scatter += np.outer(embedding - centroid, embedding - centroid)
    precision = np.linalg.inv(scatter)
    origin = sum(centroids) / (3 + classification.ORIGIN_PRIOR_OBJECT_COUNT)

    def compute_cosine(first, second):
        return first @ precision @ second / np.sqrt((first @ precision @ first) * (second @ precision @ second))

    query = close_ups["cereal box"][2]["global_embedding"]
    cosines = [compute_cosine(query - origin, centroid - origin) for centroid in centroids]
    indices, rows = classifier.compute_score_features({"global_embedding": query})
    assert indices.tolist() == np.argsort(cosines)[::-1].tolist()
    for index, row in zip(indices, rows, strict=True):
        competitor = max(0, *cosines[:index], *cosines[index + 1 :])
        view_similarities = views[index] @ query
        expected = [cosines[index], competitor, view_similarities.max(), view_similarities.mean(), 1 / 4, 1 / 2]
        assert row == pytest.approx(expected, abs=1e-4)


def test_presence_lowers_the_score_if_the_patches_show_another_object(classifier, close_ups):
    mug = close_ups["red mug"][2]
    global_only = {"global_embedding": mug["global_embedding"]}
    [(_, present_score), *_] = classifier.rank_objects(mug)
    [(label, absent_score), *_] = classifier.rank_objects(close_ups["rubber duck"][2] | global_only)
    assert label.name == "red mug"
    assert absent_score < present_score / 4


def test_a_checkpoint_without_calibration_uses_the_default(checkpoint, taught_objects, close_ups):
    classifier = Classifier(replace(checkpoint, weights={}), taught_objects)
    [(label, score), *_] = classifier.rank_objects({"global_embedding": close_ups["red mug"][2]["global_embedding"]})
    assert label.name == "red mug"
    assert score > 0.5
    borderline = np.array([GlobalScoreFeatures(0.6, 0.3, *[1.0] * (GLOBAL_FEATURE_COUNT - 2))])
    assert predict_probability(classification.DEFAULT_CALIBRATION, borderline) == pytest.approx([0.5])


def test_discovered_objects_and_the_order_of_objects_have_no_effect(checkpoint, classifier, taught_objects, close_ups):
    discovered = replace(taught_objects[0], label=Label(9, "object_9", "discovered"))
    query = close_ups["red mug"][2]
    reordered = Classifier(checkpoint, [discovered, *reversed(taught_objects)])
    assert reordered.rank_objects(query) == classifier.rank_objects(query)
    assert Classifier(checkpoint, [discovered]).rank_objects(query) == ()
