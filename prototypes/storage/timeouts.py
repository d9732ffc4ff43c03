"""Calls that may never return. They run in daemon threads, which do not delay the exit of the interpreter.

`ThreadPoolExecutor` would join its threads at exit. Starting a thread costs ten times as much as waking one, so idle
threads are reused.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from devit_model.errors import UserError

type _CallQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_MAX_IDLE_SECONDS = 2
_idle_queues: list[_CallQueue] = []  # One for each idle thread. Whoever removes a queue puts one call into it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_queues.clear)


class OperationTimeoutError(UserError):
    """An operation on one file did not finish within its timeout."""


def start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` at once in an idle or a new daemon thread, and return the future of its result."""
    future: Future[T] = Future()
    try:
        calls = _idle_queues.pop()
    except IndexError:
        calls = SimpleQueue()
        threading.Thread(target=_run_calls, args=(calls,), daemon=True).start()
    calls.put((function, future))
    return future


def call_with_timeout[T](function: Callable[[], T], timeout_seconds: float | None) -> T:
    """Call `function`, and stop waiting for it after a timeout.

    Args:
        function: Must be safe to abandon, because a thread cannot be canceled.
        timeout_seconds: None calls `function` in the current thread, with no timeout.

    Returns:
        The result of `function`.

    Raises:
        OperationTimeoutError: `function` is still running after `timeout_seconds`.
    """
    if timeout_seconds is None:
        return function()
    return wait_for_result(start_daemon_thread(function), timeout_seconds)


def wait_for_result[T](future: Future[T], timeout_seconds: float, elapsed_seconds: float = 0) -> T:
    """Return the result of `future`, or raise its exception.

    Args:
        future: A call that has started.
        timeout_seconds: The time limit of the call.
        elapsed_seconds: The part of that time that has already passed.

    Raises:
        OperationTimeoutError: The call is still running at the time limit.
    """
    try:
        future.exception(min(timeout_seconds - elapsed_seconds, threading.TIMEOUT_MAX))
    except TimeoutError:
        raise OperationTimeoutError(f"timed out after {timeout_seconds:.0f} s") from None
    return future.result()


def _run_calls(calls: _CallQueue) -> None:
    """Run the calls that arrive in `calls`, until none has arrived for `_MAX_IDLE_SECONDS`."""
    while True:
        try:
            _run_call(*calls.get(timeout=_MAX_IDLE_SECONDS))
        except Empty:
            try:
                _idle_queues.remove(calls)
            except ValueError:  # A caller has just taken this thread.
                continue
            return
        _idle_queues.append(calls)


def _run_call[T](function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
