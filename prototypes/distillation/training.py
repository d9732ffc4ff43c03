"""One worker's part of a student's training. Each step is seeded by its index, so resuming does not change it."""

import io
import itertools
import random
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from devit_model.backends.device import DeviceConfig
from devit_model.models.student.model import PROPOSER_PREFIX, load_adapted_proposer, load_frozen_proposer
from devit_model.state_dicts import add_key_prefix
from prototypes.bank.bank import Bank, load_bank
from prototypes.distillation.sample_store import SampleStore, Split
from prototypes.distillation.settings import DistillSettings
from prototypes.fitting.mosaic import MosaicSampler
from prototypes.fitting.proposer_training import PROPOSER_LEARNING_RATES, compute_mosaic_loss
from prototypes.fitting.tuning import create_optimizer, train_module, use_fixed_seed
from prototypes.progress import ProgressCallback
from prototypes.storage import StoragePath

STAGE_NAME = "Training the student"
# An annotated image is sampled far more often than a pseudo-labeled one, since there are far fewer.
_SPLIT_WEIGHTS: dict[Split, float] = {"human": 0.3, "pseudo": 0.63, "unrelated": 0.07}
_CPU_BATCH_SIZE = 2
_GPU_BATCH_SIZE = 8
_MAX_MOSAICS_PER_IMAGE = 100  # Training ends here if the time limit has not ended it.
_CHECKPOINT_INTERVAL_SECONDS = 30
_PROGRESS_TOTAL = 1000


@dataclass(frozen=True)
class StudentRun:
    """The picklable description of a student's training, which every worker receives."""

    directory: StoragePath
    settings: DistillSettings
    time_limit_seconds: float  # Of training alone, over all resumes.

    @property
    def store(self) -> SampleStore:
        """The training and validation images."""
        return SampleStore(self.directory / "samples")

    @property
    def initial_bank_file(self) -> StoragePath:
        """The student at step 0."""
        return self.directory / "start.safetensors"

    @property
    def checkpoint_file(self) -> StoragePath:
        """The adapters, the optimizer's state, and the completed steps and seconds."""
        return self.directory / "checkpoint.pt"

    def read_checkpoint(self) -> dict[str, Any]:
        """Read the latest checkpoint, with its tensors on the CPU."""
        return torch.load(io.BytesIO(self.checkpoint_file.read()), map_location="cpu", weights_only=True)

    def read_trained_bank(self) -> Bank:
        """Read the student at the latest checkpoint. It still has its teacher's thresholds."""
        state = {key: value.half() for key, value in self.read_checkpoint()["proposer"].items()}
        return replace(load_bank(self.initial_bank_file.url), fitted_state=add_key_prefix(PROPOSER_PREFIX, state))


def train_student(run: StudentRun, progress: ProgressCallback, rank: int = 0, world_size: int = 1) -> None:
    """Train from the latest checkpoint, if there is one. Rank 0 writes the checkpoints, including a final one.

    Args:
        run: The run. Its initial bank and its samples must exist.
        progress: Reports the completed thousandths of the training.
        rank: This worker's index.
        world_size: The number of workers. With more than one, the process group must be initialized.
    """
    device_config = DeviceConfig.select(run.settings.precision, run.settings.device).for_training()
    device = device_config.device
    bank = load_bank(run.initial_bank_file.url)
    assert bank.fusion_config is not None
    frozen_proposer = load_frozen_proposer(bank.model.state, device_config)
    prototypes = bank.prototypes.to(device)
    with use_fixed_seed():
        proposer = load_adapted_proposer(frozen_proposer, bank.fitted_state, len(bank.classes))
    optimizer = create_optimizer(proposer, PROPOSER_LEARNING_RATES)
    first_step = 0
    start_time = time.monotonic()
    if run.checkpoint_file.exists():
        checkpoint = run.read_checkpoint()
        proposer.load_state_dict(checkpoint["proposer"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        first_step = checkpoint["step_count"]
        start_time -= checkpoint["seconds"]

    datasets = [(weight, run.store.read(split)) for split, weight in _SPLIT_WEIGHTS.items()]
    sampler = MosaicSampler(datasets, bank.fusion_config.tta_transforms, bank.model.config.max_size)
    batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE
    image_count = sum(len(images) for _, images in datasets)
    max_step_count = run.settings.steps or _MAX_MOSAICS_PER_IMAGE * image_count // (batch_size * world_size)
    step_count = first_step
    completed_fraction = 0.0
    checkpoint_time = time.monotonic()

    def has_work(step: int) -> bool:
        """Update `completed_fraction`. All ranks must agree on it, since they end together."""
        nonlocal completed_fraction
        is_time_limited = step > 0 and not run.settings.steps
        time_fraction = is_time_limited * (time.monotonic() - start_time) / run.time_limit_seconds
        fraction = torch.tensor(max(step / max_step_count, time_fraction), device=device)
        if world_size > 1:
            dist.all_reduce(fraction, dist.ReduceOp.MAX)
        completed_fraction = min(float(fraction), 1)
        progress(STAGE_NAME, int(_PROGRESS_TOTAL * completed_fraction), _PROGRESS_TOTAL)
        return completed_fraction < 1

    def compute_loss(step: int) -> Tensor:
        rng = random.Random(f"{step}:{rank}")
        mosaics = [sampler.sample(rng) for _ in range(batch_size)]
        return compute_mosaic_loss(proposer, frozen_proposer, prototypes, mosaics)

    def save_checkpoint() -> None:
        nonlocal checkpoint_time
        checkpoint_time = time.monotonic()
        if rank == 0:
            state = {"proposer": proposer.state_dict(), "optimizer": optimizer.state_dict()}
            buffer = io.BytesIO()
            torch.save(state | {"step_count": step_count, "seconds": checkpoint_time - start_time}, buffer)
            run.checkpoint_file.write(buffer.getvalue())

    def record_step(step: int) -> None:
        nonlocal step_count
        step_count = step + 1
        if time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS:
            save_checkpoint()

    train_module(
        proposer,
        optimizer,
        itertools.takewhile(has_work, itertools.count(first_step)),
        compute_loss=compute_loss,
        get_completed_fraction=lambda step: completed_fraction,
        on_step_end=record_step,
    )
    save_checkpoint()
