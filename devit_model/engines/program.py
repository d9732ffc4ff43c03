"""A model at one static shape: fixed input buffers, a fixed sequence of kernels, and one transfer of the result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devit_model.models.base import DetectionModel
from devit_model.models.encoder import StaticInputs
from devit_model.ops.capacity import Capacities, use_static_shapes
from devit_model.ops.finite import collect_recorded_sums, record_finite
from devit_model.structures.detections import DetectionBatch

CompileBackend = str | Callable[..., Any]  # The `backend` of `torch.compile`.
_Outputs = tuple[Tensor, Tensor]  # Detections [batch_size, capacity, _COLUMN_COUNT], and whether they are invalid.
_COLUMN_COUNT = 6  # A box, a score and a label.
_MAX_COMPILED_NODE_COUNT = 5000  # Heads that loop over images exceed it. Compilation time grows with it.
_WARM_UP_RUN_COUNT = 2  # Libraries select kernels and allocate workspaces on first use, which a capture cannot do.


class StaticProgram:
    """Runs `DetectionModel.detect_padded` with fixed shapes. The first call builds it, on a GPU as a CUDA graph.

    Args:
        model: The frozen model.
        thresholds: Its `thresholds` argument, on any device.
        batch_size: The maximum number of images in a call. A smaller batch is padded.
        capacities: The length of each padded dimension.
        compile_backend: If given, the program is also compiled with `torch.compile`, which takes minutes.
    """

    def __init__(
        self,
        model: DetectionModel,
        thresholds: Tensor | None,
        batch_size: int,
        capacities: Capacities,
        compile_backend: CompileBackend | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.capacities = capacities
        self.compile_backend = compile_backend
        self._model = model
        self._thresholds = None if thresholds is None else thresholds.to(model.device_config.device)
        self._buffers: StaticInputs = {}
        self._run: Callable[[], _Outputs] | None = None

    @torch.no_grad()
    def __call__(self, images: Sequence[Tensor]) -> list[DetectionBatch] | None:
        """Detect in uint8 `images` [3, height, width] of any sizes. The host synchronizes once, for the result.

        Returns:
            The result of `DetectionModel.detect`. None if the images have no static shape, a capacity is too small, or
            a value is not finite.
        """
        with use_static_shapes(self.capacities) as overflow_flags, collect_recorded_sums() as sums:
            inputs = self._model.prepare_inputs(images)
        if inputs is None or not self._fill_buffers(inputs):
            return None
        if self._run is None:
            self._run = self._build()
        rows, is_invalid = self._run()
        is_invalid = _merge_flags([is_invalid, *overflow_flags], sums)
        packed = torch.cat([rows[: len(images)].flatten(), is_invalid[None].float()]).cpu()
        if packed[-1]:
            return None
        rows = packed[:-1].view(len(images), -1, _COLUMN_COUNT)
        return DetectionBatch(rows[..., :4], rows[..., 4], rows[..., 5].long()).split_by_image()

    def _fill_buffers(self, inputs: StaticInputs) -> bool:
        """Copy `inputs` to the buffers, and pad them with the first image. Return whether their shapes fit."""
        if not self._buffers:
            self._buffers = {name: value.new_empty(self.batch_size, *value.shape[1:]) for name, value in inputs.items()}
        if any(value.shape[1:] != self._buffers[name].shape[1:] for name, value in inputs.items()):
            return False
        for name, value in inputs.items():
            self._buffers[name][: len(value)] = value
            self._buffers[name][len(value) :] = value[:1]
        return True

    def _build(self) -> Callable[[], _Outputs]:
        # The closures do not refer to `self`, so that dropping a program frees its GPU memory at once.
        buffers = self._buffers
        run_model = _make_model_function(self._model, self._thresholds, self.capacities)
        if self.compile_backend is not None:
            from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

            # Tracing runs the heads' Python once, so that the compiler sees only tensor operations. It raises an error
            # if the model reads a tensor's value.
            traced_model = make_fx(run_model)(buffers)
            if (node_count := len(traced_model.graph.nodes)) > _MAX_COMPILED_NODE_COUNT:
                raise ValueError(f"its {node_count} operations would take too long to compile")
            run_model = torch.compile(traced_model, backend=self.compile_backend, fullgraph=True, dynamic=False)
        if self._model.device_config.device.type == "cuda":
            return _capture_cuda_graph(lambda: run_model(buffers))
        return lambda: run_model(buffers)


def _make_model_function(
    model: DetectionModel, thresholds: Tensor | None, capacities: Capacities
) -> Callable[[StaticInputs], _Outputs]:
    def run_model(inputs: StaticInputs) -> _Outputs:
        with use_static_shapes(capacities) as overflow_flags, collect_recorded_sums() as sums:
            batch = model.detect_padded(inputs, thresholds)
            record_finite(batch.scores, *(value for value in inputs.values() if value.is_floating_point()))
        columns = [batch.boxes, batch.scores[..., None], batch.labels[..., None]]
        return torch.cat([column.float() for column in columns], 2), _merge_flags(overflow_flags, sums)

    return run_model


def _merge_flags(overflow_flags: Sequence[Tensor], sums: Sequence[Tensor]) -> Tensor:
    """Return a boolean scalar that is true if one of `overflow_flags` is, or one of `sums` is not finite."""
    non_finite_flags = [~torch.stack(list(sums)).isfinite().all()] if sums else []
    return torch.stack([*overflow_flags, *non_finite_flags]).any()


def _capture_cuda_graph(function: Callable[[], _Outputs]) -> Callable[[], _Outputs]:
    """Record the kernels of `function`, and return a function that replays them into the same output tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_RUN_COUNT):
            function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the current stream, which the inner one does not do after a failed capture.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = function()

    def replay_graph(_: object = function) -> _Outputs:  # The argument keeps the function's tensors allocated.
        graph.replay()
        return outputs

    return replay_graph
