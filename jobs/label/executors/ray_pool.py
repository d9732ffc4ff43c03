"""Stream shard tasks through a Ray Data actor pool that is sized for the cluster, and grows with it.

Importing Ray takes a second, which a run without pending work saves, so the methods import it when called.
"""

import logging
import pickle
import random
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from devit_model.errors import UserError
from jobs.label.workers.config import WorkerConfig
from jobs.label.workers.crash_tracker import RemoteCrashTracker
from jobs.label.workers.watchdog import ExitingWatchdog
from jobs.label.workers.worker import Worker
from jobs.output.pending_tasks import ShardTask
from jobs.output.shard_stats import ShardStats
from jobs.runtime.cluster import can_autoscale, connect_to_ray
from jobs.runtime.resources import (
    PoolRequest,
    PoolSize,
    compute_initial_pool_size,
    count_cores_per_actor,
    list_node_resources,
)
from prototypes.progress import ProgressCallback

if TYPE_CHECKING:
    from ray.data import Dataset

_MAX_ACTOR_INIT_FAILURES = 10  # By default, one actor that dies in its constructor ends the job.
_MAX_DECODING_THREADS = 8  # More would only compete for the GIL.
_UPSCALING_UTILIZATION = 1.0  # The pool grows whenever every actor has a task.


class RayExecutor:
    """An `Executor` whose workers are Ray actors. It connects to Ray on first use, and stays connected until `close`.

    Args:
        request: The user's constraints on the pool.
    """

    def __init__(self, request: PoolRequest) -> None:
        self._request = request
        self._connection = ExitStack()
        self._worker_count: int | None = None

    def connect(self) -> None:
        """Connect to Ray, unless this process is connected already."""
        self._connection.enter_context(connect_to_ray())

    def close(self) -> None:
        """Disconnect from Ray, if `connect` opened the connection."""
        self._connection.close()

    def get_worker_count(self) -> int:
        """Get the requested number of actors or, without a request, the number that the current nodes hold."""
        if self._worker_count is None:
            self.connect()
            initial_count = compute_initial_pool_size(self._request).actor_count
            self._worker_count = max(initial_count, self._request.max_actor_count or 1)
        return self._worker_count

    def run_tasks(
        self, tasks: Sequence[ShardTask], config: WorkerConfig, progress: ProgressCallback
    ) -> Generator[tuple[ShardTask, ShardStats]]:
        """Run `tasks` on actors with `config`, and report the tiles of large images to `progress`."""
        import ray.data

        self.connect()
        layout = _plan_pool(self._request, len(tasks))
        size = layout.initial_size
        detector_spec = config.detector_spec.distribute(thread_count=max(1, size.cpus_per_actor))
        thread_count = min(max(config.thread_count, layout.cores_per_actor), _MAX_DECODING_THREADS)
        actor_config = replace(config, detector_spec=detector_spec, thread_count=thread_count)
        with closing(RemoteCrashTracker()) as crash_tracker, crash_tracker.forward_progress(progress):
            results = _make_task_dataset(tasks).map_batches(
                _WorkerActor,
                fn_constructor_args=(actor_config, crash_tracker),
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(
                    min_size=1,
                    initial_size=size.actor_count,
                    max_size=layout.max_actor_count,
                    max_tasks_in_flight_per_actor=1,
                ),
                num_cpus=size.cpus_per_actor,
                num_gpus=size.gpus_per_actor,
            )
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for task, result in map(pickle.loads, batch["result"].to_pylist()):  # type: ignore[union-attr]
                    if isinstance(result, UserError):
                        raise result
                    yield task, result


class _WorkerActor:
    """Adapts `Worker` to `map_batches`. A batch holds one task, as JSON."""

    def __init__(self, config: WorkerConfig, crash_tracker: RemoteCrashTracker) -> None:
        self._worker = Worker(config, crash_tracker, ExitingWatchdog(config.settings.model_timeout))

    def __call__(self, batch: pa.Table) -> pa.Table:
        task = ShardTask.model_validate_json(batch["task"][0].as_py())
        result: ShardStats | UserError
        try:
            result = self._worker.run_task(task)
        except UserError as error:  # Returned as a value, because Ray would wrap it in tracebacks.
            result = error
        return pa.table({"result": [pickle.dumps((task, result))]})


@dataclass(frozen=True)
class _PoolLayout:
    initial_size: PoolSize
    max_actor_count: int
    cores_per_actor: int


def _plan_pool(request: PoolRequest, task_count: int) -> _PoolLayout:
    """Fit the pool to the individual nodes of the cluster, and determine how far it may grow."""
    size = compute_initial_pool_size(request, task_count)
    node_resources = list_node_resources()
    node_cpu_counts = [
        int(resources.get("CPU", 0)) for resources in node_resources if resources.get("GPU") or not size.gpus_per_actor
    ]
    # An actor cannot span nodes, so its share of the cluster's CPUs shrinks until the nodes hold all actors.
    cpus_per_actor = size.cpus_per_actor
    while cpus_per_actor and sum(cpu_count // cpus_per_actor for cpu_count in node_cpu_counts) < size.actor_count:
        cpus_per_actor -= 1
    # Nodes that join later are used too, unless memory is what limited the pool.
    can_grow = can_autoscale() and (size.gpus_per_actor or size.actor_count == sum(node_cpu_counts))
    max_actor_count = request.max_actor_count or (task_count if can_grow else size.actor_count)
    size = replace(size, cpus_per_actor=cpus_per_actor)
    return _PoolLayout(size, min(task_count, max_actor_count), count_cores_per_actor(node_resources, size))


def _make_task_dataset(tasks: Sequence[ShardTask]) -> Dataset:
    """Make a dataset with one block per task."""
    import ray.data

    # Shuffled, so that the first shards represent the whole collection, and two jobs on one output share the work.
    rows = [{"task": task.model_dump_json()} for task in random.Random().sample(tasks, len(tasks))]
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    context = dataset.context
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.max_consecutive_actor_init_deaths = _MAX_ACTOR_INIT_FAILURES
    context.autoscaling_config.actor_pool_util_upscaling_threshold = _UPSCALING_UTILIZATION
    return dataset
