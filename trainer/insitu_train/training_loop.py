"""The training loop: seeded, logged to TensorBoard, and resumed from the last complete epoch.

`train_module` runs any `TrainableModule`. `train_head` runs it with the optimizer that the detector's heads use.
"""

import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device, set_seed
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from insitu_ros.errors import BadInput, InsituError
from insitu_train.runtime import (
    CPU_CORE_COUNT,
    DEVICE,
    HAS_GPU,
    autocast_bfloat16,
    create_accelerator,
    is_main_process,
    show_progress,
)

MIN_CHECKPOINT_INTERVAL_SECONDS = 10  # writing a checkpoint can take longer than an epoch on cached features

HEAD_STEPS_PER_EPOCH = 200  # heads sample batches without end, so an epoch is only the unit of logging and resuming
HEAD_WEIGHT_DECAY = 0.05
HEAD_MAX_GRADIENT_NORM = 2.0
HEAD_WARMUP_FRACTION = 0.08  # of the one-cycle schedule
HEAD_SCHEDULE_EXTRA_STEPS = 20  # the schedule outlasts training, so that the last steps keep a nonzero learning rate
RESERVED_CPU_CORE_COUNT = 3  # not given to batch workers, so that the process that drives the GPU is never starved

LossTerms = dict[str, Tensor]  # named scalars, whose sum is minimized
SampleBatch = Callable[[np.random.Generator], Sequence[Tensor]]


class TrainableModule(nn.Module):
    """A module whose `forward` takes the entries of a batch as keyword arguments and returns `LossTerms`."""

    max_gradient_norm: float | None = None  # None disables clipping
    requires_finite_loss = True  # if set, an epoch whose mean loss is NaN or infinite raises an error

    def create_optimizer(self) -> Optimizer:
        raise NotImplementedError

    def create_scheduler(self, optimizer: Optimizer) -> LRScheduler | None:
        """Return a scheduler that is stepped after every batch, or None for a constant learning rate."""
        return None

    def generate_batches(self, epoch: int) -> Iterator[dict[str, Any]]:
        """Yield this process's batches for the zero-based `epoch`. Every process must yield the same number.

        The loop seeds the global generators of torch and NumPy before each epoch. A resumed run is reproducible only
        if no other random state carries over from one epoch to the next.
        """
        raise NotImplementedError


def train_module(module: TrainableModule, epoch_count: int, seed: int, precision: str, run_directory: Path) -> None:
    """Train `module` in place, writing `checkpoints/` and `logs/` in `run_directory`.

    Each epoch has its own seed, so a resumed run ends with the same weights as an uninterrupted one.
    """
    accelerator = create_accelerator(precision)
    optimizer = module.create_optimizer()
    scheduler = module.create_scheduler(optimizer)
    if scheduler is not None:
        accelerator.register_for_checkpointing(scheduler)
    model, optimizer = accelerator.prepare(module, optimizer)
    first_epoch = _load_last_checkpoint(accelerator, run_directory, epoch_count)

    writer = SummaryWriter(run_directory / "logs", purge_step=first_epoch + 1) if is_main_process() else None
    progress_bar = show_progress(range(first_epoch, epoch_count), run_directory.name)
    last_checkpoint_time = -math.inf
    mean_losses: dict[str, float] = {}
    try:
        for epoch in progress_bar:
            seed_sequence = np.random.SeedSequence([seed, epoch, accelerator.process_index])
            set_seed(int(seed_sequence.generate_state(1)[0]))
            step_losses = []
            for batch in module.generate_batches(epoch):
                step_losses.append(_train_batch(accelerator, model, optimizer, batch, module.max_gradient_norm))
                if scheduler is not None:
                    scheduler.step()
                progress_bar.set_postfix({"step": len(step_losses), **mean_losses}, refresh=False)
                progress_bar.update(0)  # redraws the bar, since an epoch of fine-tuning can take an hour

            completed_count = epoch + 1
            mean_losses = _average_losses(accelerator, step_losses)
            total_loss = sum(mean_losses.values())
            if module.requires_finite_loss and not math.isfinite(total_loss):
                raise InsituError(
                    f"The loss became {total_loss} in epoch {completed_count}. Try a lower --learning-rate."
                )
            if writer is not None:
                for name, value in mean_losses.items():
                    writer.add_scalar(name, value, completed_count)
            if _is_checkpoint_due(accelerator, last_checkpoint_time) or completed_count == epoch_count:
                if writer is not None:
                    writer.flush()
                _save_checkpoint(accelerator, run_directory, completed_count)
                last_checkpoint_time = time.monotonic()
    finally:
        if writer is not None:
            writer.close()
    module.eval()


def _train_batch(
    accelerator: Accelerator,
    model: nn.Module,
    optimizer: Optimizer,
    batch: dict[str, Any],
    max_gradient_norm: float | None,
) -> LossTerms:
    """Take one optimizer step, and return the detached loss terms."""
    model.train()
    losses = model(**send_to_device(batch, accelerator.device, non_blocking=True))
    optimizer.zero_grad()
    accelerator.backward(torch.stack(list(losses.values())).sum())
    if max_gradient_norm is not None:
        accelerator.clip_grad_norm_(model.parameters(), max_gradient_norm)
    optimizer.step()
    return {name: loss.detach() for name, loss in losses.items()}


def _average_losses(accelerator: Accelerator, step_losses: list[LossTerms]) -> dict[str, float]:
    """Average each term over the steps and over the processes, so that every process sees the same values."""
    mean_losses = {}
    for name in step_losses[0]:
        process_mean = torch.stack([losses[name] for losses in step_losses]).mean()
        mean_losses[name] = accelerator.reduce(process_mean, "mean").item()
    return mean_losses


def _is_checkpoint_due(accelerator: Accelerator, last_checkpoint_time: float) -> bool:
    """Saving is a collective operation, so it is due in every process as soon as it is due in one."""
    is_due = time.monotonic() - last_checkpoint_time >= MIN_CHECKPOINT_INTERVAL_SECONDS
    due_count = accelerator.reduce(torch.tensor(float(is_due), device=accelerator.device), "sum")
    return due_count.item() > 0


def _list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the complete checkpoints, oldest first. Each is named for its number of completed epochs."""
    return sorted(run_directory.glob("checkpoints/[0-9]*"), key=lambda path: int(path.name))


def _load_last_checkpoint(accelerator: Accelerator, run_directory: Path, epoch_count: int) -> int:
    """Return the number of completed epochs, which is 0 without a checkpoint."""
    checkpoints = _list_checkpoints(run_directory)
    if not checkpoints:
        return 0
    completed_count = int(checkpoints[-1].name)
    if completed_count > epoch_count:
        raise BadInput(
            f"{run_directory} is already trained for {completed_count} epochs, more than the {epoch_count} requested. "
            "Train for at least as long, or use another directory."
        )
    accelerator.load_state(str(checkpoints[-1]))
    accelerator.print(f"Resuming {run_directory} after epoch {completed_count} of {epoch_count}.")
    return completed_count


def _save_checkpoint(accelerator: Accelerator, run_directory: Path, completed_count: int) -> None:
    # Every process writes into the same directory, which rules out the per-process name of `write_atomically`.
    partial_checkpoint = run_directory / "checkpoints" / "part"
    accelerator.save_state(str(partial_checkpoint))
    accelerator.wait_for_everyone()
    if is_main_process():
        older_checkpoints = _list_checkpoints(run_directory)
        partial_checkpoint.rename(partial_checkpoint.with_name(str(completed_count)))
        for checkpoint in older_checkpoints:
            shutil.rmtree(checkpoint)
    accelerator.wait_for_everyone()


def train_head(
    head: nn.Module,
    sample_batch: SampleBatch,
    compute_losses: Callable[..., LossTerms],
    step_count: int,
    learning_rate: float,
    run_directory: Path,
) -> None:
    """Train one of the detector's heads in place, and leave it on the CPU in evaluation mode.

    `sample_batch` returns CPU tensors. `compute_losses` receives them as positional arguments, on `DEVICE` and under
    bfloat16 autocast. `learning_rate` is the peak of the schedule.
    """
    head.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    module = _TrainableHead(head, sample_batch, compute_losses, step_count, learning_rate)
    epoch_count = math.ceil(step_count / HEAD_STEPS_PER_EPOCH)
    train_module(module, epoch_count, seed=0, precision="no", run_directory=run_directory)  # `forward` autocasts
    head.cpu()


class _TrainableHead(TrainableModule):
    """AdamW on a one-cycle schedule, with every batch and every dropout mask seeded by its step number."""

    max_gradient_norm = HEAD_MAX_GRADIENT_NORM
    requires_finite_loss = False  # a batch without a valid anchor has a centroid loss of NaN and a zero gradient

    def __init__(
        self,
        head: nn.Module,
        sample_batch: SampleBatch,
        compute_losses: Callable[..., LossTerms],
        step_count: int,
        learning_rate: float,
    ) -> None:
        super().__init__()
        self.head = head
        self._sample_batch = sample_batch
        self._compute_losses = compute_losses
        self._step_count = step_count
        self._learning_rate = learning_rate
        self._remaining_batches: Iterator[dict[str, Any]] | None = None

    def create_optimizer(self) -> Optimizer:
        parameters = [parameter for parameter in self.head.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(parameters, self._learning_rate, weight_decay=HEAD_WEIGHT_DECAY, fused=True)

    def create_scheduler(self, optimizer: Optimizer) -> LRScheduler:
        total_steps = self._step_count + HEAD_SCHEDULE_EXTRA_STEPS
        return OneCycleLR(optimizer, self._learning_rate, total_steps=total_steps, pct_start=HEAD_WARMUP_FRACTION)

    def generate_batches(self, epoch: int) -> Iterator[dict[str, Any]]:
        # One loader serves all epochs, so that its worker processes start only once.
        if self._remaining_batches is None:
            self._remaining_batches = self._load_batches(first_step=epoch * HEAD_STEPS_PER_EPOCH)
        return islice(self._remaining_batches, HEAD_STEPS_PER_EPOCH)

    def _load_batches(self, first_step: int) -> Iterator[dict[str, Any]]:
        loader: DataLoader = DataLoader(
            range(first_step, self._step_count),  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=lambda step: self._sample_batch(np.random.default_rng(step)),
            # Without a GPU, training itself occupies every core.
            num_workers=max(1, CPU_CORE_COUNT - RESERVED_CPU_CORE_COUNT) if HAS_GPU else 0,
            multiprocessing_context="fork" if HAS_GPU else None,
            pin_memory=HAS_GPU,
        )
        for step, tensors in enumerate(loader, first_step):
            torch.manual_seed(step)
            yield {"tensors": tensors}

    def forward(self, tensors: Sequence[Tensor]) -> LossTerms:
        with autocast_bfloat16(DEVICE):
            return self._compute_losses(*tensors)
