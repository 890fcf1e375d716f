import numpy as np
import pytest
import torch

from insitu_train.config import SequenceConfig
from insitu_train.experiments.filters.averages import compute_cumulative_average, compute_weighted_average
from insitu_train.experiments.filters.blstm import Blstm
from insitu_train.training_loop import train_module


def test_the_weighted_average_matches_equation_6_8():
    clip_length = 7
    noise = np.random.default_rng(0).normal(0, 0.05, (3 * clip_length, 4))
    embeddings = np.repeat(np.eye(4)[:3], clip_length, axis=0) + noise
    averages = []
    for index, embedding in enumerate(embeddings):
        is_clip_start = index % clip_length == 0
        averages.append(embedding if is_clip_start else 0.2 * embedding + 0.8 * averages[-1])
    expected = np.array([average / np.linalg.norm(average) for average in averages])
    assert compute_weighted_average(embeddings, gamma=0.8, delta=4) == pytest.approx(expected)


def test_repeated_frames_do_not_make_every_change_a_reset():
    embeddings = np.repeat([[1.0, 0.0], [0.8, 0.6], [1.0, 0.0]], 5, axis=0)
    assert compute_weighted_average(embeddings, gamma=0.9, delta=2)[5, 1] < 0.1


@pytest.mark.parametrize("frame_count", [1, 4])
def test_constant_embeddings_are_unchanged(frame_count):
    embeddings = np.tile([0.6, 0.8], (frame_count, 1))
    assert compute_weighted_average(embeddings, gamma=0.9, delta=2) == pytest.approx(embeddings)


@pytest.mark.parametrize("window", [1, 3, 50])
def test_the_cumulative_average_matches_equation_3_5(window):
    logits = np.random.default_rng(0).normal(size=(12, 3))
    expected = [logits[max(0, end - window) : end].mean(axis=0) for end in range(1, 13)]
    assert compute_cumulative_average(logits, window) == pytest.approx(np.array(expected))


def test_the_blstm_corrects_a_noisy_classifier_and_uses_future_frames(tmp_path):
    rng = np.random.default_rng(0)
    clip_length = 20
    one_hot = np.eye(3)

    def simulate_classifier(clip_labels):
        """Return one-hot predictions, of which 40% are random, and the true labels."""
        labels = np.repeat(clip_labels, clip_length)
        is_random = rng.random(len(labels)) < 0.4
        predictions = np.where(is_random, rng.integers(3, size=len(labels)), labels)
        return one_hot[predictions], labels

    probabilities, labels = simulate_classifier([0, 1, 2] * 6)
    clip_indices = np.arange(len(labels)) // clip_length
    torch.manual_seed(0)
    blstm = Blstm(probabilities, labels, clip_indices, SequenceConfig(length=50, hidden=16))
    train_module(blstm, epoch_count=15, seed=0, precision="auto", run_directory=tmp_path)

    probabilities, labels = simulate_classifier([2, 0, 1, 0, 2, 1])
    assert np.mean(probabilities.argmax(axis=1) == labels) < 0.8
    assert np.mean(blstm.predict_logits(probabilities).argmax(axis=1) == labels) > 0.88
    first_frame_is_wrong = one_hot[[0] + [1] * 19]
    assert blstm.predict_logits(first_frame_is_wrong)[0].argmax() == 1
