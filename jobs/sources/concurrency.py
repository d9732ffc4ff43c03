"""Run blocking requests concurrently, within limits on their number and their bytes."""

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from prototypes.storage.timeouts import start_daemon_thread

_REORDER_SECONDS = 1.0  # A call that runs for longer no longer delays the results of later calls.


@dataclass(frozen=True)
class _Call[Result]:
    future: Future[Result]
    byte_count: int
    start_time: float


class SerialExecutor:
    """Runs calls one at a time in one thread, which ends with this object and does not delay the interpreter's exit."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=_run_calls, args=(self._calls,), daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Wait for the earlier calls, then return the result of `function` or raise its exception."""
        future: Future[Result] = Future()
        self._calls.put((function, future))
        return future.result()


def _run_calls(calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for function, future in iter(calls.get, None):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        del function, future  # `function` may refer to the executor.


def map_concurrently[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_pending_count: int,
    get_byte_count: Callable[[Item], int] = lambda _: 0,
    max_pending_bytes: int = 0,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order except for slow calls.

    The calls run in daemon threads, so an interrupt does not wait for them.

    Args:
        function: Its exceptions propagate to the caller.
        items: Consumed lazily.
        max_pending_count: The maximum number of calls that have started and whose result has not been yielded.
        get_byte_count: Returns the size of an item's result.
        max_pending_bytes: The limit on the total size of those calls. A larger item runs alone.
    """
    pending: list[_Call[Result]] = []
    for item in items:
        byte_count = get_byte_count(item)
        while pending and (
            len(pending) >= max_pending_count
            or sum(call.byte_count for call in pending) + byte_count > max_pending_bytes
        ):
            yield _pop_result(pending)
        pending.append(_Call(start_daemon_thread(partial(function, item)), byte_count, time.monotonic()))
    while pending:
        yield _pop_result(pending)


def _pop_result[Result](pending: list[_Call[Result]]) -> Result:
    if not pending[0].future.done():
        wait([pending[0].future], max(0, pending[0].start_time + _REORDER_SECONDS - time.monotonic()))
        wait([call.future for call in pending], return_when=FIRST_COMPLETED)
    index = next(index for index, call in enumerate(pending) if call.future.done())
    return pending.pop(index).future.result()
