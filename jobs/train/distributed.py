"""Data-parallel training on several workers, through Ray Train."""

import logging
import os
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from devit_model.backends.device import resolve_device
from devit_model.errors import UserError
from jobs.runtime.cluster import select_cluster_device
from jobs.runtime.resources import compute_pool_size
from jobs.terminal import show_progress_bars
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import DeviceSettings
from prototypes.storage import StoragePath


class WorkerRun(Protocol):
    """A picklable, frozen dataclass that describes a run. Every node must reach its directory."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def settings(self) -> DeviceSettings: ...

    @property
    def directory(self) -> StoragePath: ...


type TrainFunction[Run] = Callable[[Run, ProgressCallback, int, int], None]  # Also takes the rank and the world size.


def run_distributed_training[Run: WorkerRun](train: TrainFunction[Run], run: Run, worker_count: int) -> None:
    """Train on the workers of the connected Ray cluster.

    Args:
        train: Called on every worker, inside a process group.
        run: Its first argument.
        worker_count: Each worker gets one GPU or, on a cluster without GPUs, an equal share of the CPUs.

    Raises:
        UserError: The cluster cannot hold the workers, or a worker raised this error.
    """
    device = select_cluster_device(run.settings.device, None, ray.cluster_resources())
    if device == "mps":
        raise UserError(f"--device mps trains in one process, but --workers is {worker_count}")
    run = replace(run, settings=run.settings.model_copy(update={"device": device}))
    pool_size = compute_pool_size(ray.cluster_resources(), worker_count, worker_count, gpus=int(device == "cuda"))
    thread_count = max(1, pool_size.cpus_per_actor)
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    trainer = DataParallelTrainer(
        lambda: _run_worker(train, run, thread_count),
        scaling_config=ray.train.ScalingConfig(
            num_workers=worker_count,
            use_gpu=bool(pool_size.gpus_per_actor),
            resources_per_worker={"CPU": pool_size.cpus_per_actor, "GPU": pool_size.gpus_per_actor},
        ),
        run_config=ray.train.RunConfig(storage_path=(run.directory / "ray").url),
    )
    try:
        trainer.fit()
    except ray.train.WorkerGroupError as error:
        for failure in error.worker_failures.values():
            if isinstance(failure, UserError):
                raise failure from None
        raise


def _run_worker[Run: WorkerRun](train: TrainFunction[Run], run: Run, thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    context = ray.train.get_context()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    _init_process_group(rank, world_size, backend="nccl" if resolve_device(run.settings.device) == "cuda" else "gloo")
    try:
        with show_progress_bars() as progress:
            train(run, progress if rank == 0 else ignore_progress, rank, world_size)
    finally:
        dist.destroy_process_group()


def _init_process_group(rank: int, world_size: int, backend: str) -> None:
    """Initialize the process group on the node's Ray address. `TorchTrainer`'s would listen on every interface."""
    node_address = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    listener = socket.create_server((node_address, 0)) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener and listener.getsockname())
    store = dist.TCPStore(
        host, port, world_size, is_master=rank == 0, master_listen_fd=listener.detach() if listener else None
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
