"""Cache the candidates of project images, so that changing a threshold does not run the model again."""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from jobs.serve.messages import BankSource, DetectRequest, ReplicaClient

_CACHE_SIZE = 256
_MAX_CONCURRENT_IMAGES = 2  # Leaves the replicas' queue to other clients, and bounds the image bytes in memory.

type Candidates = list[dict[str, Any]]


class CandidateCache:
    """Detects through `replicas`, once for each bank version and image."""

    def __init__(self, replicas: ReplicaClient) -> None:
        self._replicas = replicas
        self._tasks: OrderedDict[tuple[BankSource, str], asyncio.Task[Candidates]] = OrderedDict()
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_IMAGES)

    async def get_candidates(self, bank: BankSource, image_id: str, read_image: Callable[[], bytes]) -> Candidates:
        """Get all candidates of an image.

        Args:
            bank: The bank.
            image_id: Identifies the image's content.
            read_image: Reads the image's file. It is called only if the result is not cached.

        Returns:
            The result of `Detections.records`.
        """
        key = bank, image_id
        task = self._tasks.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            # When a client disconnects, Serve cancels the calls that were made in its request's context.
            task = asyncio.create_task(self._detect_candidates(bank, read_image), context=contextvars.Context())
            self._tasks[key] = task
        self._tasks.move_to_end(key)
        if len(self._tasks) > _CACHE_SIZE:
            self._tasks.popitem(last=False)
        return await asyncio.shield(task)

    def replace_bank(self, old_bank: BankSource, new_bank: BankSource) -> None:
        """Keep the results of `old_bank` for `new_bank`, which differs only in its thresholds."""
        self._tasks = OrderedDict(
            ((new_bank if bank == old_bank else bank, image_id), task) for (bank, image_id), task in self._tasks.items()
        )

    async def _detect_candidates(self, bank: BankSource, read_image: Callable[[], bytes]) -> Candidates:
        async with self._slots:
            image = await asyncio.to_thread(read_image)
            result = await self._replicas.detect(image, DetectRequest(bank, min_score=0, masks=False))
        return result.detections
