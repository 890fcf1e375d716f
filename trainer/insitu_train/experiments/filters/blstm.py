"""The bidirectional LSTM of equations 3.1 to 3.4, which corrects a classifier using past and future frames."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from insitu_train.config import SequenceConfig
from insitu_train.training_loop import LossTerms, TrainableModule

STEPS_PER_EPOCH = 10
SEQUENCES_PER_BATCH = 4
RMSPROP_LEARNING_RATE = 0.003
RMSPROP_SMOOTHING = 0.9


class Blstm(TrainableModule):
    """Trains on a classifier's `probabilities`, (frames, objects), with the label and the clip index of each frame."""

    def __init__(
        self, probabilities: np.ndarray, labels: np.ndarray, clip_indices: np.ndarray, config: SequenceConfig
    ) -> None:
        super().__init__()
        object_count = probabilities.shape[1]
        self._probabilities = torch.tensor(probabilities).float()
        self._labels = torch.tensor(labels)
        self._sequence_length = config.length
        self._frame_indices_by_clip = [np.flatnonzero(clip_indices == index) for index in np.unique(clip_indices)]
        self.lstm = nn.LSTM(object_count, config.hidden, batch_first=True, bidirectional=True)
        self.dense = nn.Linear(2 * config.hidden, object_count)

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.RMSprop(self.parameters(), lr=RMSPROP_LEARNING_RATE, alpha=RMSPROP_SMOOTHING)

    def generate_batches(self, epoch: int) -> Iterator[dict[str, Tensor]]:
        for _ in range(STEPS_PER_EPOCH):
            frame_indices = np.stack([self._sample_sequence() for _ in range(SEQUENCES_PER_BATCH)])
            yield {"probabilities": self._probabilities[frame_indices], "labels": self._labels[frame_indices]}

    def _sample_sequence(self) -> np.ndarray:
        """Return frame indices. The clips are shuffled, so that the order of the objects cannot be learned."""
        clip_order = torch.randperm(len(self._frame_indices_by_clip))
        frame_indices = np.concatenate([self._frame_indices_by_clip[index] for index in clip_order])
        offset = int(torch.randint(len(frame_indices), ()))
        return np.roll(frame_indices, offset)[: self._sequence_length]

    def forward(self, probabilities: Tensor, labels: Tensor) -> LossTerms:
        logits = self._compute_logits(probabilities)
        return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}

    def _compute_logits(self, probabilities: Tensor) -> Tensor:
        """The input and the output are (sequences, frames, objects)."""
        hidden_states, _ = self.lstm(probabilities)
        return self.dense(hidden_states)

    @torch.no_grad()
    def predict_logits(self, probabilities: np.ndarray) -> np.ndarray:
        """Filter (frames, objects) probabilities of any length, in chunks of the training sequence length."""
        chunks = torch.tensor(probabilities).to(self.dense.weight).split(self._sequence_length)
        logits = [self._compute_logits(chunk.unsqueeze(0)).squeeze(0) for chunk in chunks]
        return torch.cat(logits).cpu().numpy()
