"""Decide, for each batch, between the eager path and a `StaticProgram`.

The first batches run eagerly, which measures how long the padded dimensions must be. A program with those capacities
is then built, and used only if it agrees with the eager path on the same batch. A batch that overflows it runs eagerly.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from devit_model.engines.agreement import compute_agreement
from devit_model.engines.program import CompileBackend, StaticProgram
from devit_model.models.base import DetectionModel
from devit_model.ops.capacity import Capacities, record_lengths
from devit_model.structures.detections import DetectionBatch

logger = logging.getLogger("devit")

MIN_AGREEMENT = 0.8  # Rounding in float16 reorders near-ties, which changes what NMS keeps.
WARM_UP_BATCH_COUNT = 3
_RETRY_BATCH_COUNT = 64  # The eager batches after a program has proved too small at its largest capacities.
_COMPILE_AFTER_SECONDS = 300.0  # About as long as compilation takes, so that it can at most double a job's time.
_MAX_BATCH_PADDING = 4  # A batch may use a program of up to this multiple of its size.
_MAX_CAPACITY = 2048  # The memory of static NMS grows with its square.
# Of the moving average of the fraction of batches that overflow.
_OVERFLOW_RATE_WEIGHT = 1 / 16
_RESIZING_OVERFLOW_RATE = 0.1
_MAX_OVERFLOW_RATE = 0.5


@dataclass
class _ProgramState:
    """The program of one batch size, and its statistics since it was built."""

    program: StaticProgram | None = None
    remaining_eager_count: int = WARM_UP_BATCH_COUNT  # The batches until a missing program is built.
    overflow_rate: float = 0.0
    run_seconds: float = 0.0


class StaticShapeEngine:
    """Computes `model.detect(images, thresholds=thresholds)`, from static programs once they pay.

    Attributes:
        compile_backend: If set, a program that has run for `compile_after_seconds` is compiled with it. That blocks one
            call for minutes, which suits a long job and not a service.
        compile_after_seconds: See `compile_backend`.
        fallback_reason: Why all batches now run eagerly, or None.
        static_batch_count: The number of batches whose result came from a program.
    """

    def __init__(self, model: DetectionModel, thresholds: Tensor | None) -> None:
        self.compile_backend: CompileBackend | None = None
        self.compile_after_seconds = _COMPILE_AFTER_SECONDS
        self.fallback_reason: str | None = None
        self.static_batch_count = 0
        self._model = model
        self._thresholds = thresholds
        self._max_lengths: dict[str, int] = {}
        self._states = defaultdict[int, _ProgramState](_ProgramState)  # By batch size.
        self._lock = threading.Lock()  # A program has one set of buffers.

    def __call__(self, images: Sequence[Tensor]) -> list[DetectionBatch]:
        """Detect in uint8 `images` [3, height, width] of any sizes. See `DetectionModel.detect` for the result."""
        with self._lock:
            if self.fallback_reason or not images:
                return self._detect_eagerly(images)
            batch_size = self._select_batch_size(len(images))
            state = self._states[batch_size]
            should_compile = self._should_compile(state)
            failure = None
            if state.program is not None and not should_compile:
                try:
                    if (results := self._run_program(state, state.program, images)) is not None:
                        return results
                except Exception as error:
                    failure = _describe_error(error)
            expected = self._detect_eagerly(images)  # If this raises too, the fault is not the program's.
            if failure is None and should_compile:
                self._compile_program(batch_size, images, expected)
            elif failure is None:
                failure = self._update_program(batch_size, images, expected)
            if failure is not None:
                logger.warning("The static-shape engine is disabled, and the model runs eagerly: %s", failure)
                self.fallback_reason = failure
                self._states.clear()
            return expected

    def _detect_eagerly(self, images: Sequence[Tensor]) -> list[DetectionBatch]:
        with record_lengths(self._max_lengths):
            return self._model.detect(images, thresholds=self._thresholds)

    def _select_batch_size(self, image_count: int) -> int:
        """Select the smallest suitable batch size that has a program, or else the next power of two."""
        built_sizes = (size for size, state in self._states.items() if state.program is not None)
        suitable_sizes = [size for size in built_sizes if image_count <= size <= _MAX_BATCH_PADDING * image_count]
        return min(suitable_sizes, default=1 << (image_count - 1).bit_length())

    def _should_compile(self, state: _ProgramState) -> bool:
        if self.compile_backend is None or state.program is None or state.program.compile_backend is not None:
            return False
        return state.run_seconds >= self.compile_after_seconds

    def _run_program(
        self, state: _ProgramState, program: StaticProgram, images: Sequence[Tensor]
    ) -> list[DetectionBatch] | None:
        start_time = time.perf_counter()
        results = program(images)
        state.run_seconds += time.perf_counter() - start_time
        state.overflow_rate += _OVERFLOW_RATE_WEIGHT * ((results is None) - state.overflow_rate)
        self.static_batch_count += results is not None
        return results

    def _update_program(self, batch_size: int, images: Sequence[Tensor], expected: list[DetectionBatch]) -> str | None:
        """After an eager batch, build, enlarge or drop the program if that is due. Return why that failed, or None."""
        state = self._states[batch_size]
        if state.program is None:
            state.remaining_eager_count -= 1
            if state.remaining_eager_count > 0:
                return None
        elif state.overflow_rate < _RESIZING_OVERFLOW_RATE:
            return None
        elif state.program.capacities == self._get_capacities():
            if state.overflow_rate > _MAX_OVERFLOW_RATE:
                self._states[batch_size] = _ProgramState(remaining_eager_count=_RETRY_BATCH_COUNT)
            return None
        state.program = None  # Free its memory first.
        self._states[batch_size] = _ProgramState(remaining_eager_count=_RETRY_BATCH_COUNT)
        return self._build_program(batch_size, images, expected)

    def _compile_program(self, batch_size: int, images: Sequence[Tensor], expected: list[DetectionBatch]) -> None:
        logger.info("Compiling the model for batches of %d images; this can take several minutes.", batch_size)
        self._states[batch_size].run_seconds = 0.0
        if failure := self._build_program(batch_size, images, expected, self.compile_backend):
            logger.warning("The model is not compiled, and keeps running without compilation: %s", failure)
            self.compile_backend = None

    def _build_program(
        self,
        batch_size: int,
        images: Sequence[Tensor],
        expected: list[DetectionBatch],
        compile_backend: CompileBackend | None = None,
    ) -> str | None:
        """Build a program, and install it if it reproduces `expected` for `images`. Return why it failed, or None."""
        program = StaticProgram(self._model, self._thresholds, batch_size, self._get_capacities(), compile_backend)
        try:
            actual = program(images)
        except Exception as error:
            return _describe_error(error)
        if actual is None:  # These images cannot verify it.
            return None
        agreement = compute_agreement(actual, expected)
        if agreement < MIN_AGREEMENT:
            return f"it reproduces {agreement:.0%} of the eager path's best detections; {MIN_AGREEMENT:.0%} is required"
        self._states[batch_size] = _ProgramState(program)
        return None

    def _get_capacities(self) -> Capacities:
        return {name: min(_MAX_CAPACITY, _round_up_length(length)) for name, length in self._max_lengths.items()}


def _round_up_length(length: int) -> int:
    """Round up to the series 1, 2, 3, 4, 6, 8, 12, 16, ..., so that growing lengths cause few rebuilds."""
    power_of_two = 1 << max(0, length - 1).bit_length()
    three_quarters = power_of_two * 3 // 4
    return three_quarters if 0 < length <= three_quarters else power_of_two


def _describe_error(error: Exception) -> str:
    """Log the traceback for debugging. Return only text, since it would hold the failed attempt's tensors."""
    logger.debug("The static program failed.", exc_info=error)
    first_line, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {first_line}"
