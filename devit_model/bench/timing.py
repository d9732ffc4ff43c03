"""Measure the time per image of each stage of a model, and its utilization of the device's peak FLOP rate."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from devit_model.backends.device import DeviceConfig
from devit_model.backends.onednn import linear
from devit_model.layers.quantized_linear import DynamicQuantizedLinear, QuantizedLinear
from devit_model.layers.transformer import TransformerBlock

_REMAINDER_STAGE = "heads and the rest"  # A released key of `Timing.stages`.
# The peak FLOP rate is that of the fastest of several products of square matrices.
_CPU_MATRIX_SIZE = 2048
_GPU_MATRIX_SIZE = 8192
_MATRIX_PRODUCT_COUNT = 5
_GIGA = 1e9
_GIB = 2**30


@dataclass(frozen=True)
class Timing:
    """The result of a benchmark.

    Attributes:
        hardware: The device and the dtype.
        images_per_second: The throughput.
        stages: Seconds per image, by stage name.
        gflop: GFLOP per image in the encoder's matrix products and convolutions.
        ceiling: The device's peak GFLOP per second, measured on one large matrix product.
        peak_gib: Peak resident memory of this process.
        peak_device_gib: Peak allocated memory of a CUDA device.
    """

    hardware: str
    images_per_second: float
    stages: dict[str, float]
    gflop: float
    ceiling: float
    peak_gib: float
    peak_device_gib: float | None

    @property
    def share_of_ceiling(self) -> float:
        """The achieved FLOP rate as a fraction of `ceiling`."""
        return self.gflop * self.images_per_second / self.ceiling

    def __str__(self) -> str:
        total_seconds = sum(self.stages.values())
        stage_lines = [
            f"  {name:18}{1000 * seconds:9.1f} ms {seconds / total_seconds:5.0%}"
            for name, seconds in self.stages.items()
        ]
        device_memory = f", and {self.peak_device_gib:.2f} GiB on the device" if self.peak_device_gib else ""
        return "\n".join(
            [
                f"{self.hardware}: {self.images_per_second:.3g} images a second",
                *stage_lines,
                f"Compute: {self.gflop:.0f} GFLOP per image",
                f"Utilization: {self.share_of_ceiling:.0%} of the ceiling of {self.ceiling:,.0f} GFLOP/s",
                f"Peak memory: {self.peak_gib:.2f} GiB{device_memory}",
            ]
        )


def measure_timing(
    run_inference: Callable[[], object],
    image_count: int,
    encoder: nn.Module,
    stages: Mapping[str, nn.Module],
    device_config: DeviceConfig,
) -> Timing:
    """Profile an inference run. The caller must warm up the model first.

    Args:
        run_inference: Processes the images. On a CUDA device it is called twice.
        image_count: Number of images that one call processes.
        encoder: Its FLOPs are counted, and those of `stages`.
        stages: The modules to time separately, by name. None of them may contain another.
        device_config: The model's device and dtype.
    """
    stage_seconds = defaultdict[str, float](float)
    flop_counts = []

    def start_stage(name: str, *_: object) -> None:
        stage_seconds[name] -= _get_synchronized_time(device_config)

    def end_stage(name: str, *_: object) -> None:
        stage_seconds[name] += _get_synchronized_time(device_config)

    def record_flops(module: nn.Module, inputs: object, output: Tensor) -> None:
        flop_counts.append(_count_flops(module, output))

    with ExitStack() as hooks:
        for name, module in stages.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(start_stage, name)))
            hooks.enter_context(module.register_forward_hook(partial(end_stage, name)))
        for module in nn.ModuleList([encoder, *stages.values()]).modules():  # Each module once.
            hooks.enter_context(module.register_forward_hook(record_flops))
        profiled_seconds = measure_seconds(run_inference, device_config)
    stage_seconds[_REMAINDER_STAGE] = profiled_seconds - sum(stage_seconds.values())

    # Synchronizing around each stage stalls a GPU, so its throughput comes from a second run without hooks.
    is_cuda = device_config.device.type == "cuda"
    total_seconds = measure_seconds(run_inference, device_config) if is_cuda else profiled_seconds
    return Timing(
        hardware=f"{describe_device(device_config)}, {device_config.dtype_name}",
        images_per_second=image_count / total_seconds,
        stages={name: seconds / image_count for name, seconds in stage_seconds.items()},
        gflop=sum(flop_counts) / image_count / _GIGA,
        peak_gib=_get_peak_memory_gib(),
        peak_device_gib=torch.cuda.max_memory_allocated(device_config.device) / _GIB if is_cuda else None,
        ceiling=_measure_peak_gflop_rate(device_config),  # Last, because its matrices would raise the peak memory.
    )


def describe_device(device_config: DeviceConfig) -> str:
    """Describe the device of `device_config`: a GPU's model name, or the CPU's thread count."""
    if device_config.device.type == "cuda":
        return torch.cuda.get_device_name(device_config.device)
    return "Apple GPU" if device_config.device.type == "mps" else f"CPU, {torch.get_num_threads()} threads"


def measure_seconds(function: Callable[[], object], device_config: DeviceConfig) -> float:
    """Time one call of `function`, including the kernels that it queued on the device of `device_config`."""
    start_time = _get_synchronized_time(device_config)
    function()
    return _get_synchronized_time(device_config) - start_time


def _get_synchronized_time(device_config: DeviceConfig) -> float:
    if device_config.device.type != "cpu":
        torch.accelerator.synchronize(device_config.device)
    return time.perf_counter()


def _count_flops(module: nn.Module, output: Tensor) -> int:
    """Count the floating-point operations of one call of `module`, excluding those of its submodules."""
    if isinstance(module, nn.Linear | QuantizedLinear | DynamicQuantizedLinear):
        return 2 * output.numel() * module.in_features
    if isinstance(module, nn.Conv2d):
        return 2 * output.numel() * module.weight[0].numel()
    if isinstance(module, TransformerBlock):  # The two matrix products of attention.
        token_count = output.shape[1]
        return 4 * output.numel() * token_count
    return 0


def _get_peak_memory_gib() -> float:
    import resource  # Unavailable on Windows, where the rest of devit must still import.

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / _GIB


def _measure_peak_gflop_rate(device_config: DeviceConfig) -> float:
    size = _CPU_MATRIX_SIZE if device_config.device.type == "cpu" else _GPU_MATRIX_SIZE
    matrix = torch.randn(size, size, device=device_config.device).to(device_config.dtype)
    seconds = min(measure_seconds(partial(linear, matrix, matrix), device_config) for _ in range(_MATRIX_PRODUCT_COUNT))
    return 2 * size**3 / seconds / _GIGA
