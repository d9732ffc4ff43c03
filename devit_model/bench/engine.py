"""Check the static-shape engine against the eager path, and time both beside a plain transformers script."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from devit_model.backbones.owlvit import OWL_IMAGE_SIZE
from devit_model.backends.device import DeviceConfig
from devit_model.backends.jpeg import decode_jpegs
from devit_model.bench.cases import Case
from devit_model.bench.synthetic import make_images
from devit_model.bench.timing import measure_seconds
from devit_model.engines.agreement import compute_agreement
from devit_model.engines.program import CompileBackend
from devit_model.engines.static_shape import MIN_AGREEMENT, WARM_UP_BATCH_COUNT, StaticShapeEngine

# Crops of the synthetic 640×480 image, as height and width, with the aspect ratios of a collection of photographs.
_MIXED_SIZES = ((480, 640), (427, 640), (480, 360), (480, 640), (360, 640), (480, 320), (480, 480), (375, 500))
_PLAIN_INPUT_SIZE = (476, 644)  # DINOv2's input for a 640×480 image.
_PLAIN_BATCH_SIZES = (8, 32, 64)
_JPEG_QUALITY = 90


@dataclass(frozen=True)
class EngineResult:
    """One way to run one model.

    Attributes:
        mode: "eager", "static" or "compiled".
        images_per_second: On images of one size, including their upload and the download of the results.
        mixed_images_per_second: Likewise on images of mixed sizes.
        setup_seconds: The time of the batches that precede the first one in this mode.
        agreement: `compute_agreement` with the eager path, on the images of mixed sizes.
        failure: Why the mode did not run or does not agree, or None.
    """

    mode: str
    images_per_second: float
    mixed_images_per_second: float
    setup_seconds: float
    agreement: float
    failure: str | None = None


def make_mixed_images(image_count: int) -> list[Tensor]:
    """Create `image_count` synthetic uint8 images [3, height, width] of several sizes and aspect ratios."""
    sizes = (_MIXED_SIZES[index % len(_MIXED_SIZES)] for index in range(image_count))
    return [
        image[:, :height, :width].contiguous()
        for image, (height, width) in zip(make_images(image_count), sizes, strict=True)
    ]


def check_engine(
    case: Case, device_config: DeviceConfig, batch_size: int, pass_count: int, compile_backend: CompileBackend | None
) -> Iterator[EngineResult]:
    """Run a model eagerly, with static shapes and optionally compiled, as `Detector` does.

    Args:
        case: The model.
        device_config: Its device and precision.
        batch_size: Images in one pass.
        pass_count: Timed passes for each rate.
        compile_backend: The backend of `torch.compile`. None omits compilation.

    Yields:
        The result of each mode.
    """
    model = case.build_model(case.build_encoder(device_config), device_config)
    model.merge_adapters()
    uniform_images = make_images(batch_size)
    mixed_images = make_mixed_images(batch_size)

    def measure_rates(detect: Callable[[Sequence[Tensor]], object]) -> tuple[float, float]:
        return (
            _measure_rate(partial(detect, uniform_images), batch_size, pass_count, device_config),
            _measure_rate(partial(detect, mixed_images), batch_size, pass_count, device_config),
        )

    expected = model.detect(mixed_images)
    yield EngineResult("eager", *measure_rates(model.detect), setup_seconds=0.0, agreement=1.0)

    engine = StaticShapeEngine(model, None)

    def measure_mode(mode: str, setup_batches: Sequence[Sequence[Tensor]]) -> EngineResult:
        setup_seconds = measure_seconds(lambda: list(map(engine, setup_batches)), device_config)
        initial_count = engine.static_batch_count
        agreement = compute_agreement(engine(mixed_images), expected)
        failure = engine.fallback_reason
        if failure is None and engine.static_batch_count == initial_count:
            failure = "the batch ran eagerly"
        if mode == "compiled" and engine.compile_backend is None:
            failure = "compilation failed"
        if failure is None and agreement < MIN_AGREEMENT:
            failure = "the detections differ"
        return EngineResult(mode, *measure_rates(engine), setup_seconds, agreement, failure)

    yield measure_mode("static", [mixed_images] + [uniform_images] * (WARM_UP_BATCH_COUNT - 1))
    if compile_backend is not None:
        engine.compile_backend = compile_backend
        engine.compile_after_seconds = 0
        yield measure_mode("compiled", [uniform_images])


@torch.no_grad()
def measure_plain_rate(device_config: DeviceConfig, pass_count: int) -> tuple[float, int]:
    """Time transformers' DINOv2-S and OWL-ViT B/32 image tower, on inputs that are already on the device.

    Args:
        device_config: The device and the dtype.
        pass_count: Timed passes for each batch size.

    Returns:
        The highest rate in images per second, and its batch size.
    """
    from transformers import Dinov2Config, Dinov2Model, OwlViTVisionConfig, OwlViTVisionModel

    dinov2 = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14))
    owlvit = OwlViTVisionModel(OwlViTVisionConfig())
    networks = torch.nn.ModuleList([dinov2, owlvit]).eval().to(device_config.device, device_config.dtype)

    def run_networks(inputs: Sequence[Tensor]) -> None:
        for network, pixels in zip(networks, inputs, strict=True):
            network(pixels)

    rates = []
    for batch_size in (1,) if device_config.device.type == "cpu" else _PLAIN_BATCH_SIZES:
        inputs = [
            torch.randn(batch_size, 3, *size, device=device_config.device, dtype=device_config.dtype)
            for size in (_PLAIN_INPUT_SIZE, (OWL_IMAGE_SIZE, OWL_IMAGE_SIZE))
        ]
        rates.append((_measure_rate(partial(run_networks, inputs), batch_size, pass_count, device_config), batch_size))
    return max(rates)


def measure_jpeg_decoding(device_config: DeviceConfig, batch_size: int, pass_count: int) -> tuple[float, float]:
    """Decode `pass_count` batches of `batch_size` JPEGs of 640×480 pixels on the device of `device_config`.

    Returns:
        Images per second, and the mean absolute difference from Pillow's pixels in gray levels.
    """
    buffer = io.BytesIO()
    Image.fromarray(make_images(1)[0].permute(1, 2, 0).numpy()).save(buffer, "JPEG", quality=_JPEG_QUALITY)
    decode_batch = partial(decode_jpegs, [buffer.getvalue()] * batch_size, device_config.device)
    expected = torch.from_numpy(np.array(Image.open(buffer))).permute(2, 0, 1)
    error = float((decode_batch()[-1].cpu().float() - expected).abs().mean())
    return _measure_rate(decode_batch, batch_size, pass_count, device_config), error


def _measure_rate(
    run_batch: Callable[[], object], batch_size: int, pass_count: int, device_config: DeviceConfig
) -> float:
    run_batch()  # Warm-up.
    return batch_size * pass_count / sum(measure_seconds(run_batch, device_config) for _ in range(pass_count))
