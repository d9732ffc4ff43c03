"""Show the progress of long operations on standard error: as bars on a terminal, and otherwise as log lines."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import rich.progress
from rich.console import Console

from prototypes.progress import ProgressCallback

_LOG_INTERVAL_SECONDS = 30
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"


def configure_logging() -> None:
    """Print devit's log messages on standard error. Without a terminal, each begins with the time."""
    handler = logging.StreamHandler()
    if not sys.stderr.isatty():
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", _TIME_FORMAT))
    logger = logging.getLogger("devit")
    logger.addHandler(handler)
    logger.propagate = False


@contextmanager
def show_progress_bars() -> Iterator[ProgressCallback]:
    """Display progress until the block exits.

    Yields:
        A progress callback. On a terminal it draws one bar per stage. Otherwise it prints a line when a stage
        completes, and at most every `_LOG_INTERVAL_SECONDS` in between.
    """
    console = Console(stderr=True)
    if not (console.is_terminal and sys.stderr.isatty()):  # Rich also obeys FORCE_COLOR, which CI systems set.
        yield _ProgressLog().report_progress
        return
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
    bars = rich.progress.Progress(*columns, console=console)
    task_ids: dict[str, rich.progress.TaskID] = {}

    def report_progress(stage: str, completed_count: int, total_count: int) -> None:
        if stage not in task_ids:
            task_ids[stage] = bars.add_task(stage)
            bars.start()
        bars.update(task_ids[stage], completed=completed_count, total=total_count)

    try:
        yield report_progress
    finally:
        if task_ids:
            bars.stop()


@dataclass
class _StageState:
    start_time: float
    start_count: int
    last_count: int


class _ProgressLog:
    """Prints lines with the time, a stage's counts, its mean rate, and the time left at that rate."""

    def __init__(self) -> None:
        self._stages: dict[str, _StageState] = {}
        self._last_log_time = time.monotonic()

    def report_progress(self, stage: str, completed_count: int, total_count: int) -> None:
        now = time.monotonic()
        state = self._stages.get(stage)
        if state is None or completed_count < state.last_count:  # A stage may run several times.
            state = _StageState(now, completed_count, completed_count)
            self._stages[stage] = state
        state.last_count = completed_count
        if completed_count != total_count and now - self._last_log_time < _LOG_INTERVAL_SECONDS:
            return
        self._last_log_time = now
        line = f"{time.strftime(_TIME_FORMAT)} {stage}: {completed_count}/{total_count}"
        if completed_count > state.start_count and now > state.start_time:
            rate = (completed_count - state.start_count) / (now - state.start_time)
            line += f", {rate:.2f}/s"
            if completed_count < total_count:
                line += f", {timedelta(seconds=round((total_count - completed_count) / rate))} left"
        print(line, file=sys.stderr, flush=True)
