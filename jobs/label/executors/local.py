"""Run shard tasks in the calling process."""

from collections.abc import Generator, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from devit_model.errors import UserError
from jobs.label.workers.config import WorkerConfig
from jobs.label.workers.crash_tracker import CrashTracker
from jobs.label.workers.watchdog import ModelWatchdog
from jobs.label.workers.worker import Worker
from jobs.output.pending_tasks import ShardTask
from jobs.output.shard_stats import ShardStats
from prototypes.progress import ProgressCallback
from prototypes.storage.timeouts import start_daemon_thread

_POLL_SECONDS = 0.05


class LocalExecutor:
    """An `Executor` with one worker in this process. An image that crashes the worker ends the job.

    The worker has its own thread, which is abandoned if the model hangs.
    """

    def get_worker_count(self) -> int:
        """Return 1."""
        return 1

    def run_tasks(
        self, tasks: Sequence[ShardTask], config: WorkerConfig, progress: ProgressCallback
    ) -> Generator[tuple[ShardTask, ShardStats]]:
        """Run `tasks` in order on a worker with `config`, and report the tiles of large images to `progress`."""
        watchdog = ModelWatchdog(config.settings.model_timeout)
        worker = Worker(config, CrashTracker(progress), watchdog)
        requests: SimpleQueue[ShardTask | None] = SimpleQueue()
        results: SimpleQueue[ShardStats] = SimpleQueue()

        def run_requested_tasks() -> None:
            for task in iter(requests.get, None):
                results.put(worker.run_task(task))

        worker_future = start_daemon_thread(run_requested_tasks)
        try:
            for task in tasks:
                requests.put(task)
                yield task, _wait_for_stats(results, worker_future, watchdog)
        finally:
            watchdog.cancel()
            requests.put(None)


def _wait_for_stats(
    results: SimpleQueue[ShardStats], worker_future: Future[None], watchdog: ModelWatchdog
) -> ShardStats:
    while not watchdog.is_expired:
        try:
            return results.get(timeout=_POLL_SECONDS)
        except Empty:
            pass
        if worker_future.done():
            worker_future.result()  # Raises the worker's exception.
    raise UserError(
        "the model exceeded --model-timeout; increase it if the model is slow, or run the command again, which uses "
        "Ray actors and isolates an image on which the model hangs"
    )
