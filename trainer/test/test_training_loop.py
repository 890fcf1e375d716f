"""`train_head`. test_training.py covers `train_module` through the experiments."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from insitu_train import training_loop
from insitu_train.runtime import DEVICE, autocast_bfloat16
from insitu_train.training_loop import train_head

STEPS_PER_EPOCH = 10
STEP_COUNT = 25  # the last epoch is partial
LEARNING_RATE = 0.01


@pytest.fixture(autouse=True)
def shorten_epochs(monkeypatch):
    monkeypatch.setattr(training_loop, "HEAD_STEPS_PER_EPOCH", STEPS_PER_EPOCH)


def create_head():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 2))


def sample_batch(rng):
    return [torch.from_numpy(rng.standard_normal((4, 3), np.float32))]


def compute_losses(head, inputs):
    outputs = head(inputs).float()
    return {"large enough to clip": 30 * (outputs - 1).square().mean(), "small": outputs.abs().mean()}


def train_reference_head():
    head = create_head().to(DEVICE)
    optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT + 20, pct_start=0.08)
    for step in range(STEP_COUNT):
        [inputs] = sample_batch(np.random.default_rng(step))
        torch.manual_seed(step)
        with autocast_bfloat16(DEVICE):
            losses = compute_losses(head, inputs.to(DEVICE))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 2.0)
        optimizer.step()
        scheduler.step()
    return head.cpu()


def test_a_head_trains_as_in_a_plain_loop(tmp_path):
    head = create_head()
    train_head(head, sample_batch, lambda inputs: compute_losses(head, inputs), STEP_COUNT, LEARNING_RATE, tmp_path)
    assert not head.training
    torch.testing.assert_close(head.state_dict(), train_reference_head().state_dict(), rtol=0, atol=0)


def test_an_interrupted_head_resumes_from_its_checkpoint(tmp_path):
    call_counter = itertools.count()
    interrupted_step = STEPS_PER_EPOCH + 3

    def train_new_head():
        head = create_head()

        def compute_losses_or_interrupt(inputs):
            if next(call_counter) == interrupted_step:
                raise KeyboardInterrupt
            return compute_losses(head, inputs)

        train_head(head, sample_batch, compute_losses_or_interrupt, STEP_COUNT, LEARNING_RATE, tmp_path)
        return head

    with pytest.raises(KeyboardInterrupt):
        train_new_head()
    head = train_new_head()
    resumed_step_count = next(call_counter) - (interrupted_step + 1)
    assert resumed_step_count == STEP_COUNT - STEPS_PER_EPOCH
    torch.testing.assert_close(head.state_dict(), train_reference_head().state_dict(), rtol=0, atol=0)


def test_a_mean_over_no_samples_does_not_stop_a_head(tmp_path):
    head = create_head()

    def compute_losses_with_nan(inputs):
        return {**compute_losses(head, inputs), "empty": head(inputs[:0]).float().mean()}

    train_head(head, sample_batch, compute_losses_with_nan, STEP_COUNT, LEARNING_RATE, tmp_path)
    assert all(parameter.isfinite().all() for parameter in head.parameters())
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["3"]
