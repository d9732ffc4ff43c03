"""Compare a model's results on a device with its float32 results on the CPU, and measure its rates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from devit_model.backends.device import DeviceConfig
from devit_model.bench.cases import Case
from devit_model.bench.synthetic import make_images
from devit_model.bench.timing import measure_seconds
from devit_model.ops.vision import box_iou
from devit_model.structures.detections import DetectionBatch
from devit_model.trainer import run_training_step
from devit_model.transforms.preprocessing import resize_image

_COMPARED_DETECTION_COUNT = 20
_MIN_MATCH_IOU = 0.9
_TIMED_PASS_COUNT = 3


@dataclass(frozen=True)
class Errors:
    """Deviations from the float32 CPU result. Each is 0 for identical results."""

    features: float  # Relative L2 error of the backbone's features.
    unmatched: float  # Fraction of the top-scoring reference detections with no detection of their class at IoU 0.9.
    scores: float  # Mean absolute error of the matched detections' scores.
    masks: float  # Mean absolute error of their mask probabilities.
    loss: float  # Relative error of a training step's total loss.
    gradient: float  # Cosine distance of that step's gradient.

    def list_violations(self, limits: "Errors") -> list[str]:
        """List the names of the errors that exceed `limits` or are not finite."""
        return [name for name, value in vars(self).items() if not value <= getattr(limits, name)]


# Random weights leave many near-ties, which rounding reorders, so some detections and sampled boxes differ.
FLOAT32_LIMITS = Errors(features=1e-3, unmatched=0.15, scores=2e-3, masks=1e-2, loss=2e-2, gradient=5e-2)
REDUCED_PRECISION_LIMITS = Errors(features=5e-2, unmatched=0.5, scores=5e-2, masks=5e-2, loss=0.1, gradient=0.3)


@dataclass(frozen=True)
class CheckResult:
    """One model on one device in one dtype."""

    device_config: DeviceConfig
    errors: Errors
    images_per_second: float
    training_step_seconds: float

    def list_violations(self) -> list[str]:
        """List the names of the errors that exceed the limits of the dtype."""
        is_float32 = self.device_config.dtype == torch.float32
        return self.errors.list_violations(FLOAT32_LIMITS if is_float32 else REDUCED_PRECISION_LIMITS)


@dataclass(frozen=True)
class _Outputs:
    features: Tensor
    detections: DetectionBatch
    loss: float
    gradient: Tensor


class _CpuRandomness(TorchFunctionMode):
    """Generate random numbers on the CPU, so that one seed gives the same samples and dropout masks on every device."""

    _FUNCTIONS = (torch.multinomial, torch.rand_like, F.dropout, F.dropout2d)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in self._FUNCTIONS:
            return func(*args, **(kwargs or {}))
        tensor, *other_args = args
        result = func(tensor.cpu().float().contiguous(), *other_args, **(kwargs or {}))
        return result.to(tensor.device, tensor.dtype if result.is_floating_point() else result.dtype)


def check_case(case: Case, targets: Sequence[DeviceConfig], batch_size: int) -> Iterator[CheckResult]:
    """Run inference and a training step on each target, and compare them with float32 on the CPU.

    Args:
        case: The model.
        targets: The devices and dtypes to check.
        batch_size: Images in each inference pass on a target. The first image is compared.

    Yields:
        One result for each target.
    """
    expected, _, _ = _run_case(case, DeviceConfig.select("fp32", "cpu"), batch_size=1)
    for device_config in targets:
        actual, run_inference, run_step = _run_case(case, device_config, batch_size)
        pass_count = 1 if device_config.device.type == "cpu" else _TIMED_PASS_COUNT
        inference_seconds = min(measure_seconds(run_inference, device_config) for _ in range(pass_count))
        training_seconds = min(measure_seconds(run_step, device_config) for _ in range(pass_count))
        errors = _compute_errors(actual, expected)
        yield CheckResult(device_config, errors, batch_size / inference_seconds, training_seconds)


def _run_case(
    case: Case, device_config: DeviceConfig, batch_size: int
) -> tuple[_Outputs, Callable[[], object], Callable[[], object]]:
    """Compute the outputs to compare. Also return functions that repeat the inference pass and the training step."""
    encoder = case.build_encoder(device_config)
    detect = case.build_detector(encoder, device_config)
    module, compute_losses = case.build_training(encoder, device_config)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-6)
    images = make_images(batch_size)

    def run_step() -> dict[str, float]:
        return run_training_step(module, optimizer, [compute_losses()], None)

    torch.manual_seed(0)
    with _CpuRandomness():
        loss = sum(run_step().values())
    gradient = torch.cat([parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None])
    # Only the CPU resizes in uint8, which alone changes the features by more than the float32 limit. They are therefore
    # compared on an image that needs no further resizing.
    (image_features,) = encoder([resize_image(images[0], *case.get_input_size())])
    outputs = _Outputs(image_features.features.float().cpu(), detect(images)[0], loss, gradient.cpu())
    return outputs, lambda: detect(images), run_step


def _compute_errors(actual: _Outputs, expected: _Outputs) -> Errors:
    reference = expected.detections[:_COMPARED_DETECTION_COUNT]
    is_same_class = reference.labels[:, None] == actual.detections.labels
    ious, indices = F.pad(box_iou(reference.boxes, actual.detections.boxes) * is_same_class, (0, 1)).max(1)
    is_matched = ious >= _MIN_MATCH_IOU
    matched_reference = reference[is_matched]
    matches = actual.detections[indices[is_matched]]
    mask_error = 0.0
    if matches.masks is not None and matched_reference.masks is not None:
        mask_error = float((matches.masks - matched_reference.masks).abs().mean())
    return Errors(
        features=float((actual.features - expected.features).norm() / expected.features.norm().clamp(min=1e-12)),
        unmatched=1 - float(is_matched.float().mean()),
        scores=float((matches.scores - matched_reference.scores).abs().mean()),
        masks=mask_error,
        loss=abs(actual.loss / expected.loss - 1),
        gradient=max(1 - float(F.cosine_similarity(actual.gradient.double(), expected.gradient.double(), dim=0)), 0),
    )
