"""Detect a model that hangs. A call into torch cannot be canceled, so its process or its thread is given up."""

import faulthandler
import math
import time
from typing import override

_STDERR_DESCRIPTOR = 2


class WorkerCanceled(BaseException):
    """Ends a worker whose job has stopped. It is no `Exception`, so it is not attributed to an image."""


class ModelWatchdog:
    """A reusable context manager that times its block, for another thread to poll.

    Args:
        timeout_seconds: The time limit from the start of the block, or from the last `restart`.
    """

    def __init__(self, timeout_seconds: float = math.inf) -> None:
        self._timeout_seconds = timeout_seconds
        self._deadline = math.inf
        self._is_canceled = False

    def __enter__(self) -> None:
        self.restart()

    def __exit__(self, *exception_info: object) -> None:
        self._deadline = math.inf

    @property
    def is_expired(self) -> bool:
        """Whether the block is still running after its time limit."""
        return time.monotonic() > self._deadline

    def restart(self) -> None:
        """Start the timeout again, because the model has made progress. Raises `WorkerCanceled` after `cancel`."""
        if self._is_canceled:
            raise WorkerCanceled
        self._deadline = time.monotonic() + self._timeout_seconds

    def cancel(self) -> None:
        """Make the worker stop at its next batch."""
        self._is_canceled = True


class ExitingWatchdog(ModelWatchdog):
    """At the time limit, prints every thread's stack and ends the process, even if the hanging call holds the GIL.

    Ray then replaces the actor, and the job treats the timeout as a crash.
    """

    @override
    def __exit__(self, *exception_info: object) -> None:
        faulthandler.cancel_dump_traceback_later()

    @override
    def restart(self) -> None:
        faulthandler.dump_traceback_later(self._timeout_seconds, file=_STDERR_DESCRIPTOR, exit=True)
