"""Update `detections/` and `coco/` in the background. Rewriting them for each edit would take most of a save's time."""

import logging
import threading
from typing import Self

from devit_model.errors import UserError
from jobs.output.directory import OutputDirectory
from jobs.output.shard_stats import rewrite_derived_files

logger = logging.getLogger("devit")

REWRITE_INTERVAL_SECONDS = 10


class DerivedFileWriter:
    """Rewrites the stale derived files of `output` during a `with` block. `finalize_output` does the rest."""

    def __init__(self, output: OutputDirectory) -> None:
        self._output = output
        self._stale_indices: set[int] = set()
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._rewrite_periodically, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped.set()
        self._thread.join()

    def mark_stale(self, shard_index: int) -> None:
        """Schedule a rewrite of the shard `shard_index`."""
        self._stale_indices.add(shard_index)

    def _rewrite_periodically(self) -> None:
        while not self._is_stopped.wait(REWRITE_INTERVAL_SECONDS):
            for _ in range(len(self._stale_indices)):
                try:
                    rewrite_derived_files(self._output.reload(), self._stale_indices.pop())
                except (UserError, OSError) as error:
                    logger.warning(f"{error}; the corrections are saved, and detections/ is updated at the end")
