"""Classifiers on L2-normalized embeddings. None of them retrains the network."""

from collections.abc import Callable

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from insitu_train.experiments.losses.ctn import compute_centroids

MAX_NEIGHBOR_COUNT = 5
LOGISTIC_INVERSE_REGULARIZATION = 100  # C; inputs of unit norm need large weights
LOGISTIC_MAX_ITERATIONS = 1000


class NearestCentroid(ClassifierMixin, BaseEstimator):
    """Equations 6.6 and 6.7. Unlike scikit-learn's class of this name, it normalizes the centroids."""

    def fit(self, embeddings: np.ndarray, labels: np.ndarray) -> "NearestCentroid":
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        self.centroids_ = compute_centroids(torch.from_numpy(embeddings), torch.from_numpy(class_indices)).numpy()
        return self

    def predict(self, embeddings: np.ndarray) -> np.ndarray:
        similarities = embeddings @ self.centroids_.T
        return self.classes_[similarities.argmax(axis=1)]


def create_logistic_regression() -> LogisticRegression:
    return LogisticRegression(C=LOGISTIC_INVERSE_REGULARIZATION, max_iter=LOGISTIC_MAX_ITERATIONS)


# Each factory takes the number of samples that the classifier will be fitted on.
CLASSIFIER_FACTORIES: dict[str, Callable[[int], ClassifierMixin]] = {
    "nearest centroid": lambda sample_count: NearestCentroid(),
    "k-NN": lambda sample_count: KNeighborsClassifier(min(MAX_NEIGHBOR_COUNT, sample_count)),
    "linear SVM": lambda sample_count: LinearSVC(random_state=0),
    "logistic regression": lambda sample_count: create_logistic_regression(),
}
