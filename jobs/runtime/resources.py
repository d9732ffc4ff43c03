"""Size an actor pool for a cluster: the number of actors, and the CPUs and GPUs that each reserves."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devit_model.backends.options import DeviceOption
from devit_model.errors import UserError
from jobs.runtime.cluster import DETECTOR_BYTES, can_autoscale, request_resources, select_cluster_device

_MAX_CPUS_PER_GPU_ACTOR = 2
# One process cannot supply these GPUs with images, and each has at least 40 GB of memory. The names are Ray's.
_SHARED_GPU_TYPES = {"A40", "A100", "A800", "B200", "B300", "GB200", "GH200", "H100", "H200", "H800", "L40", "L40S"}
_SHARED_ACTOR_COUNTS = (4, 2)  # Per GPU.
_GPU_TYPE_PREFIX = "accelerator_type:"
_FRACTION_TOLERANCE = 1e-6  # Keeps a rounding error in 1 / fraction from losing an actor.


@dataclass(frozen=True)
class PoolRequest:
    """The user's constraints on a pool. None leaves a value to the cluster's resources.

    With `may_share_gpus`, `count_actors_per_gpu` determines the fraction of a GPU that each actor reserves.
    """

    max_actor_count: int | None = None
    gpus_per_actor: float | None = None
    may_share_gpus: bool = False

    @classmethod
    def from_options(
        cls, device: DeviceOption, workers: int | None, gpus: float | None, is_light_model: bool = False
    ) -> PoolRequest:
        """Combine the options that affect a pool. This needs no connection to Ray.

        Args:
            device: `--device`. Any value but "auto" determines whether actors reserve a GPU.
            workers: `--workers`, the maximum number of actors.
            gpus: `--gpus`, the GPUs that each actor reserves.
            is_light_model: Whether several actors may share a GPU if neither `workers` nor `gpus` is given.

        Returns:
            The request.

        Raises:
            UserError: `device` contradicts `gpus`.
        """
        may_share_gpus = is_light_model and workers is None and gpus is None
        if device == "auto":
            return cls(workers, gpus, may_share_gpus)
        select_cluster_device(device, None if gpus is None else gpus > 0, {})
        if device == "cuda":
            return cls(workers, gpus or 1, may_share_gpus)
        default_actor_count = 1 if device == "mps" else None  # Ray does not schedule the single Apple GPU.
        return cls(workers or default_actor_count, 0)


@dataclass(frozen=True)
class PoolSize:
    """The number of actors in a pool, and the resources that each reserves."""

    actor_count: int
    cpus_per_actor: int
    gpus_per_actor: float


def compute_pool_size(
    resources: Mapping[str, float], task_count: int, workers: int | None, gpus: float | None = None
) -> PoolSize:
    """Plan one actor for each GPU or GPU fraction or, on CPUs, one for each core that memory allows.

    Single-threaded actors have the highest throughput per core.

    Args:
        resources: The cluster's resources, as Ray reports them.
        task_count: Number of tasks. The pool has no more actors than that.
        workers: The requested number of actors. None means as many as fit.
        gpus: GPUs per actor: 0, 1 or a fraction. None means 1 if the cluster has GPUs.

    Returns:
        The pool's size.

    Raises:
        UserError: The cluster cannot satisfy `workers` or `gpus`.
    """
    cpu_count = int(resources.get("CPU", 0))
    gpu_count = int(resources.get("GPU", 0))
    gpus_per_actor = min(1, gpu_count) if gpus is None else gpus
    if gpus_per_actor and not gpu_count:
        raise UserError(f"--device cuda or --gpus was given, but {_describe_missing_gpus()}")
    slot_count = _count_actor_slots(resources, gpus_per_actor)
    if workers and workers > slot_count:
        capacity = f"{gpu_count} GPUs" if gpus_per_actor else f"{cpu_count} CPUs"
        raise UserError(f"--workers {workers}: the cluster can have only {capacity}")
    if gpus_per_actor:
        cpus_per_actor = min(_MAX_CPUS_PER_GPU_ACTOR, cpu_count // slot_count)
        return PoolSize(min(workers or slot_count, task_count), cpus_per_actor, gpus_per_actor)
    if not cpu_count:
        raise UserError("the Ray cluster has no CPUs or GPUs to run on; add a worker node")
    memory_slot_count = int(resources.get("memory", cpu_count * DETECTOR_BYTES) // DETECTOR_BYTES)
    actor_count = min(workers or max(1, min(cpu_count, memory_slot_count)), task_count)
    return PoolSize(actor_count, cpu_count // actor_count, 0)


def compute_initial_pool_size(request: PoolRequest, task_count: int = sys.maxsize) -> PoolSize:
    """Size a pool for the connected cluster's current nodes, after waiting for the autoscaler to launch a first one.

    Args:
        request: The user's constraints. On a cluster that can autoscale, the pool may start below `max_actor_count`.
        task_count: Number of tasks. The pool has no more actors than that.

    Returns:
        The pool's initial size.

    Raises:
        UserError: The cluster cannot satisfy `request`.
    """
    import ray

    request_resources("GPU" if request.gpus_per_actor else "CPU")
    resources = ray.cluster_resources()
    if request.may_share_gpus and resources.get("GPU"):
        return compute_pool_size(resources, task_count, None, 1 / count_actors_per_gpu(list_node_resources()))
    actor_count = request.max_actor_count
    if actor_count and can_autoscale():
        gpus_per_actor = compute_pool_size(resources, task_count, None, request.gpus_per_actor).gpus_per_actor
        actor_count = min(actor_count, _count_actor_slots(resources, gpus_per_actor))
    return compute_pool_size(resources, task_count, actor_count, request.gpus_per_actor)


def list_node_resources() -> list[dict[str, float]]:
    """List the resources of each live node of the connected cluster."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def count_actors_per_gpu(node_resources: Sequence[Mapping[str, float]]) -> int:
    """Count the actors that share a GPU by default, so that one reads and commits while another runs the model.

    Args:
        node_resources: The resources of each node. At least one has a GPU.

    Returns:
        The largest of `_SHARED_ACTOR_COUNTS` for which every GPU is a fast one, and has a core and `DETECTOR_BYTES` of
        host memory for each actor. Otherwise 1.
    """
    limits = []
    for resources in node_resources:
        if gpu_count := resources.get("GPU"):
            gpu_types = {name.removeprefix(_GPU_TYPE_PREFIX).partition("-")[0] for name in resources}
            host_limit = min(resources.get("CPU", 0), resources.get("memory", 0) / DETECTOR_BYTES) / gpu_count
            limits.append(host_limit if gpu_types & _SHARED_GPU_TYPES else 1)
    return next((count for count in _SHARED_ACTOR_COUNTS if count <= min(limits)), 1)


def count_cores_per_actor(node_resources: Sequence[Mapping[str, float]], size: PoolSize) -> int:
    """Count the cores for each actor of a pool of `size`, on the nodes that `node_resources` describes.

    A GPU actor reserves few cores, so that it fits on any node, but it decodes with its share of all of its node's.
    """
    if not size.gpus_per_actor:
        return size.cpus_per_actor
    gpu_nodes = (resources for resources in node_resources if resources.get("GPU", 0) >= 1)
    return min(
        (int(node.get("CPU", 0)) // _count_actor_slots(node, size.gpus_per_actor) for node in gpu_nodes), default=0
    )


def _count_actor_slots(resources: Mapping[str, float], gpus_per_actor: float) -> int:
    """Count the actors that fit on the cluster's GPUs or, if `gpus_per_actor` is 0, on its CPUs."""
    if not gpus_per_actor:
        return int(resources.get("CPU", 0))
    return int(resources.get("GPU", 0)) * int(1 / gpus_per_actor + _FRACTION_TOLERANCE)


def _describe_missing_gpus() -> str:
    if can_autoscale():
        return "the cluster has no GPUs, and its autoscaler can add none"
    from devit_model.backends.device import describe_cuda_failure

    return f"this machine has no GPUs that torch can use: {describe_cuda_failure()}"
