"""Each loss is compared with its equation, written with plain loops."""

import itertools
import math
from statistics import fmean

import pytest
import torch

from insitu_train.config import METHOD_NAMES, TrainingConfig
from insitu_train.experiments.losses import METHODS_BY_NAME
from insitu_train.experiments.losses.base import Batch, LossSpec
from insitu_train.experiments.losses.s_triplet import sample_true_columns

OBJECT_COUNT = 3
FEATURE_DIMENSION = 7
FEATURE_MAP_CHANNELS = 8
EMBEDDING_DIMENSION = 5


def create_method_and_batch(name, labels=(0, 0, 1, 1, 2, 2), **options):
    torch.manual_seed(1)
    config = TrainingConfig(dimensions=EMBEDDING_DIMENSION, **options)
    method = METHODS_BY_NAME[name](LossSpec(config, OBJECT_COUNT, FEATURE_DIMENSION, FEATURE_MAP_CHANNELS))
    batch_size = len(labels)
    batch = Batch(
        labels=torch.tensor(labels),
        features=torch.randn(batch_size, FEATURE_DIMENSION),
        embeddings=torch.randn(batch_size, EMBEDDING_DIMENSION, requires_grad=True),
        feature_map=torch.randn(batch_size, FEATURE_MAP_CHANNELS, 1, 1),
        perturbed_embeddings=torch.randn(batch_size, EMBEDDING_DIMENSION),
        target_images=torch.randint(256, (batch_size, 4, 4, 3)).byte(),
    )
    return method, batch


def compute_dot_product(first, second):
    return sum(x * y for x, y in zip(first, second))


def normalize_vector(vector):
    norm = math.hypot(*vector)
    return [x / norm for x in vector]


def normalize_rows(matrix):
    return [normalize_vector(row) for row in matrix.tolist()]


def compute_cross_entropy(logits, label):
    return -math.log(math.exp(logits[label]) / sum(math.exp(logit) for logit in logits))


def compute_softmax_loss(method, inputs, labels):
    weights = method.classifier.weight.tolist()
    biases = method.classifier.bias.tolist()
    losses = []
    for vector, label in zip(inputs.tolist(), labels.tolist()):
        logits = [compute_dot_product(weight, vector) + bias for weight, bias in zip(weights, biases)]
        losses.append(compute_cross_entropy(logits, label))
    return fmean(losses)


def compute_hinge(anchor, positive, negative):
    return max(0, math.dist(anchor, positive) - math.dist(anchor, negative))


def list_possible_sums(terms_by_anchor):
    """Return every sum of one term per anchor. A loss that samples its negatives must equal one of them."""
    return [sum(terms) for terms in itertools.product(*terms_by_anchor)]


def list_possible_triplet_losses(batch):
    embeddings = normalize_rows(batch.embeddings)
    labels = batch.labels.tolist()
    terms_by_anchor = []
    for anchor, anchor_label in enumerate(labels):
        positives = [index for index, label in enumerate(labels) if label == anchor_label and index != anchor]
        negatives = [index for index, label in enumerate(labels) if label != anchor_label]
        terms = [
            compute_hinge(embeddings[anchor], embeddings[positive], embeddings[negative])
            for positive, negative in itertools.product(positives, negatives)
        ]
        terms_by_anchor.append(terms or [0])
    return list_possible_sums(terms_by_anchor)


def is_close_to_any(loss, candidates):
    return any(abs(loss.item() - candidate) < 2e-5 for candidate in candidates)


def test_the_command_line_offers_every_method():
    assert tuple(METHODS_BY_NAME) == METHOD_NAMES


def test_softmax_matches_equation_6_3():
    method, batch = create_method_and_batch("softmax")
    assert method(batch).item() == pytest.approx(compute_softmax_loss(method, batch.embeddings, batch.labels))


@pytest.mark.parametrize("fine_tune", [False, True])
def test_s_triplet_matches_equation_5_5_and_has_two_branches_when_fine_tuning(fine_tune):
    method, batch = create_method_and_batch("s-triplet", labels=(0, 0, 1, 1, 2), fine_tune=fine_tune)
    softmax_loss = compute_softmax_loss(method, batch.features if fine_tune else batch.embeddings, batch.labels)
    torch.manual_seed(0)
    triplet_loss = method.compute_triplet_loss(batch)
    assert triplet_loss > 0.1
    assert is_close_to_any(triplet_loss, list_possible_triplet_losses(batch))
    torch.manual_seed(0)
    assert method(batch).item() == pytest.approx(softmax_loss + 0.0001 * triplet_loss.item(), abs=1e-6)


def test_ctn_matches_equations_6_1_to_6_6():
    alpha = 0.3
    beta = 0.7
    method, batch = create_method_and_batch("ctn", labels=(0, 0, 1, 1, 2), alpha=alpha, beta=beta)
    training_embeddings = torch.nn.functional.normalize(torch.randn(9, EMBEDDING_DIMENSION))
    training_labels = torch.arange(9) % OBJECT_COUNT
    method.begin_epoch(0, lambda: (training_embeddings, training_labels))

    centroids = []
    for label in range(OBJECT_COUNT):
        rows = training_embeddings[training_labels == label].tolist()
        centroids.append(normalize_vector([sum(column) for column in zip(*rows)]))
    terms_by_anchor = []
    for anchor, label in zip(normalize_rows(batch.embeddings), batch.labels.tolist()):
        negatives = [centroid for index, centroid in enumerate(centroids) if index != label]
        terms_by_anchor.append([compute_hinge(anchor, centroids[label], negative) for negative in negatives])
    centroid_losses = set(list_possible_sums(terms_by_anchor))
    softmax_loss = compute_softmax_loss(method, batch.embeddings, batch.labels)
    possible_totals = [
        softmax_loss + alpha * triplet_loss + beta * centroid_loss
        for triplet_loss, centroid_loss in itertools.product(set(list_possible_triplet_losses(batch)), centroid_losses)
    ]
    assert min(centroid_losses) > 0
    for _ in range(10):
        assert is_close_to_any(method(batch), possible_totals)


def test_ctn_updates_its_centroids_at_the_configured_interval():
    method, _ = create_method_and_batch("ctn", renew=3)
    update_epochs = []
    for epoch in range(7):
        previous_centroids = method.centroids.clone()
        method.begin_epoch(epoch, lambda: (torch.randn(OBJECT_COUNT, EMBEDDING_DIMENSION), torch.arange(OBJECT_COUNT)))
        if not torch.equal(previous_centroids, method.centroids):
            update_epochs.append(epoch)
    assert update_epochs == [0, 3, 6]


def test_every_true_column_is_sampled_and_no_other():
    torch.manual_seed(0)
    mask = torch.tensor([[True, False, True, False, True]] * 200)
    assert set(sample_true_columns(mask).tolist()) == {0, 2, 4}


@pytest.mark.parametrize("fine_tune", [False, True])
def test_s_rae_matches_equation_4_1(fine_tune):
    method, batch = create_method_and_batch("s-rae", fine_tune=fine_tune)
    reconstructions = method.reconstruct_images(batch)
    assert reconstructions.shape == batch.target_images.shape
    value_pairs = zip(batch.target_images.flatten().tolist(), reconstructions.flatten().tolist())
    squared_error = fmean((target / 255 - estimate) ** 2 for target, estimate in value_pairs)
    softmax_loss = compute_softmax_loss(method, batch.embeddings, batch.labels)
    assert method(batch).item() == pytest.approx(squared_error + softmax_loss, rel=1e-5)
    [gradient] = torch.autograd.grad(reconstructions.sum(), batch.embeddings)
    assert gradient.abs().sum() > 0


def test_center_loss_adds_half_the_squared_distance_to_each_center():
    method, batch = create_method_and_batch("center")
    centers = torch.nn.init.normal_(method.centres).tolist()
    samples = zip(batch.embeddings.tolist(), batch.labels)
    center_loss = fmean(math.dist(embedding, centers[label]) ** 2 / 2 for embedding, label in samples)
    softmax_loss = compute_softmax_loss(method, batch.embeddings, batch.labels)
    assert method(batch).item() == pytest.approx(softmax_loss + 0.1 * center_loss)


@pytest.mark.parametrize(
    ("name", "softmax_weight", "distance_weight"), [("stability", 1, 0.01), ("invariance", 0.05, 0.95)]
)
def test_consistency_losses_add_the_distance_to_the_perturbed_embedding(name, softmax_weight, distance_weight):
    method, batch = create_method_and_batch(name)
    distances = map(math.dist, normalize_rows(batch.embeddings), normalize_rows(batch.perturbed_embeddings))
    softmax_loss = compute_softmax_loss(method, batch.embeddings, batch.labels)
    expected = softmax_weight * softmax_loss + distance_weight * fmean(distances)
    assert method(batch).item() == pytest.approx(expected, rel=1e-5)


def apply_sphereface_margin(angle):
    """Return ψ(θ): cos 4θ, extended piecewise so that it decreases monotonically."""
    interval_index = angle // (math.pi / 4)
    return (-1) ** interval_index * math.cos(4 * angle) - 2 * interval_index


@pytest.mark.parametrize(
    ("name", "apply_margin"),
    [
        ("cosface", lambda angle: math.cos(angle) - 0.35),
        ("arcface", lambda angle: math.cos(angle + 0.5)),
        ("sphereface", apply_sphereface_margin),
    ],
)
def test_angular_margins_match_equation_6_9(name, apply_margin):
    method, batch = create_method_and_batch(name)
    class_weights = normalize_rows(method.loss.W.T)
    losses = []
    for embedding, label in zip(normalize_rows(batch.embeddings), batch.labels.tolist()):
        cosines = [compute_dot_product(embedding, weight) for weight in class_weights]
        cosines[label] = apply_margin(math.acos(cosines[label]))
        losses.append(compute_cross_entropy([30 * cosine for cosine in cosines], label))
    assert method(batch).item() == pytest.approx(fmean(losses), rel=1e-4)


@pytest.mark.parametrize("name", METHOD_NAMES)
@pytest.mark.parametrize("labels", [(0, 0, 0), (0, 1, 2), (0, 0, 1, 1)])
def test_gradients_are_finite_at_zero_distance_and_without_triplets(name, labels):
    method, batch = create_method_and_batch(name, labels)
    batch.embeddings.data[1] = batch.embeddings.data[0]
    batch.perturbed_embeddings[0] = batch.embeddings.data[0]
    method(batch).backward()
    assert batch.embeddings.grad.isfinite().all()
