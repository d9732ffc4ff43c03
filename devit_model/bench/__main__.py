"""Time or check models on random weights. This needs only the PyTorch stack, and no network."""

import argparse
import logging
import sys
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import torch

from devit_model.backends.device import DeviceConfig
from devit_model.backends.options import DeviceOption, Precision
from devit_model.bench.cases import CASES, Case
from devit_model.bench.check import Errors, check_case
from devit_model.bench.engine import check_engine, measure_jpeg_decoding, measure_plain_rate
from devit_model.bench.synthetic import make_images
from devit_model.bench.timing import describe_device, measure_timing
from devit_model.errors import UserError

_DEFAULT_MODEL = "devit-s"
_DEFAULT_PASS_COUNT = 2
_ENGINE_PASS_COUNT = 10
_ENGINE_MODELS = ("devit-s", "devit-s-single", "devit-s-fitted", "student", "authors-l")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m devit_model.bench", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check", action="store_true", help="Compare inference and a training step with float32 on the CPU."
    )
    mode.add_argument(
        "--engine", action="store_true", help="Check and time the static-shape engine, beside a plain script."
    )
    parser.add_argument("--compile", action="store_true", help="With --engine, also compile each model (minutes).")
    parser.add_argument(
        "--model", choices=CASES, help=f"Default: {_DEFAULT_MODEL}; with --check or --engine, all that apply."
    )
    parser.add_argument("--device", choices=get_args(DeviceOption), default="auto")
    parser.add_argument("--precision", choices=get_args(Precision), default="auto")
    parser.add_argument("--classes", type=int, default=20, help="Number of classes.")
    parser.add_argument("--batch", type=int, default=16, help="Images of 640×480 pixels in one pass.")
    parser.add_argument(
        "--passes",
        type=int,
        help=f"Timed passes, without --check. Default: {_DEFAULT_PASS_COUNT}, or {_ENGINE_PASS_COUNT} for --engine.",
    )
    options = parser.parse_args()
    if options.check and options.passes:
        parser.error("--passes does not apply to --check")
    if options.compile and not options.engine:
        parser.error("--compile needs --engine")
    return options


def _print_timing(case: Case, device_config: DeviceConfig, batch_size: int, pass_count: int) -> None:
    encoder = case.build_encoder(device_config)
    detect = case.build_detector(encoder, device_config)
    images = make_images(batch_size)

    def run_passes() -> None:
        for _ in range(pass_count):
            detect(images)

    detect(images)  # Warm-up.
    stages = dict(encoder.named_children())
    print(measure_timing(run_passes, batch_size * pass_count, encoder, stages, device_config))


def _print_checks(options: argparse.Namespace, device_config: DeviceConfig, scratch_directory: Path) -> bool:
    """Print a table row for each model and dtype, and return whether all of them passed."""
    targets = [device_config]
    if device_config.device.type != "cpu" and device_config.dtype != torch.float32:
        targets.append(DeviceConfig.select("fp32", options.device))
    print(f"{describe_device(device_config)}, torch {torch.__version__}, batch size {options.batch}")
    error_names = "".join(f"{field.name:>11}" for field in fields(Errors))
    print(f"{'model':16}{'dtype':10}{'images/s':>9}{'step ms':>9}{error_names}  result")
    all_passed = True
    for name in [options.model] if options.model else CASES:
        case_directory = scratch_directory / name
        case_directory.mkdir()
        for result in check_case(CASES[name](options.classes, case_directory), targets, options.batch):
            violations = result.list_violations()
            all_passed &= not violations
            rates = f"{result.images_per_second:9.1f}{1000 * result.training_step_seconds:9.0f}"
            errors = "".join(f"{value:11.1e}" for value in vars(result.errors).values())
            status = f"FAILED: {', '.join(violations)}" if violations else "ok"
            print(f"{name:16}{result.device_config.dtype_name:10}{rates}{errors}  {status}", flush=True)
    return all_passed


def _print_engine_checks(options: argparse.Namespace, device_config: DeviceConfig, scratch_directory: Path) -> bool:
    """Print a table row for each model and mode, and return whether all of them passed."""
    pass_count = options.passes or _ENGINE_PASS_COUNT
    print(f"{describe_device(device_config)}, {device_config.dtype_name}, torch {torch.__version__}")
    plain_rate, plain_batch_size = measure_plain_rate(device_config, pass_count)
    print(f"Plain script: {plain_rate:.1f} images/s at batch size {plain_batch_size}", flush=True)
    print(f"Batch size {options.batch}; 'mixed' is images/s on mixed sizes")
    print(f"{'model':16}{'mode':10}{'images/s':>9}{'× plain':>9}{'mixed':>9}{'setup s':>9}{'agreement':>11}  result")
    all_passed = True
    for name in [options.model] if options.model else _ENGINE_MODELS:
        case = CASES[name](options.classes, scratch_directory)
        compile_backend = "inductor" if options.compile else None
        for result in check_engine(case, device_config, options.batch, pass_count, compile_backend):
            all_passed &= result.failure is None
            rate = result.images_per_second
            rates = f"{rate:9.1f}{rate / plain_rate:9.2f}{result.mixed_images_per_second:9.1f}"
            status = f"FAILED: {result.failure}" if result.failure else "ok"
            row = f"{name:16}{result.mode:10}{rates}{result.setup_seconds:9.1f}{result.agreement:11.0%}  {status}"
            print(row, flush=True)
    decoding_rate, pixel_error = measure_jpeg_decoding(device_config, options.batch, pass_count)
    print(f"JPEG decoding: {decoding_rate:.0f} images/s, {pixel_error:.2f} gray levels from Pillow")
    return all_passed


def main() -> int:
    """Run the command, and return its exit status: 1 if a check failed, and 2 for an unavailable device."""
    options = _parse_options()
    try:
        device_config = DeviceConfig.select(options.precision, options.device)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2
    with TemporaryDirectory(prefix="devit-bench-") as scratch_directory:
        if options.check:
            return 0 if _print_checks(options, device_config, Path(scratch_directory)) else 1
        if options.engine:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("devit").setLevel(logging.DEBUG)  # Shows the traceback of a failure.
            return 0 if _print_engine_checks(options, device_config, Path(scratch_directory)) else 1
        case = CASES[options.model or _DEFAULT_MODEL](options.classes, Path(scratch_directory))
        _print_timing(case, device_config, options.batch, options.passes or _DEFAULT_PASS_COUNT)
    return 0


if __name__ == "__main__":
    sys.exit(main())
