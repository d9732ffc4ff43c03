"""The static-shape engine against the eager path, on shrunk models with random weights."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from devit_model.backbones import owlvit, resnet
from devit_model.backends.device import DeviceConfig
from devit_model.bench.cases import CASES
from devit_model.bench.engine import check_engine
from devit_model.bench.synthetic import make_images
from devit_model.engines.agreement import compute_agreement
from devit_model.engines.program import StaticProgram
from devit_model.engines.static_shape import WARM_UP_BATCH_COUNT, StaticShapeEngine
from devit_model.models.extensions.negatives import NegativeFilter, NegativeFilterModel
from devit_model.ops.capacity import record_lengths
from tests.simulated_device import DEVICE, SimulatedDevice

pytestmark = pytest.mark.slow

CPU = DeviceConfig(torch.device("cpu"), torch.float32)
CLASS_COUNT = 3
SMALL = {"width": 64, "depth": 1, "min_size": 84, "max_size": 84, "hidden_width": 8, "max_detections": 6}
OWL_OVERRIDES = {"proposals": 16, "classifier_blocks": 1, "box_refiner_blocks": 1, "box_refiner_side": 6}
OVERRIDES = {
    "devit-s": OWL_OVERRIDES,
    "devit-s-single": OWL_OVERRIDES,
    "devit-s-fitted": OWL_OVERRIDES,
    "authors-l": {"proposals": 8, "map_width": 8, "min_size": 60, "max_size": 80},
}
SOURCE_IMAGES = make_images(3)


def crop_images(*sizes):
    return [
        image[:, : 3 * height : 3, : 3 * width : 3]
        for image, (height, width) in zip(SOURCE_IMAGES, sizes, strict=False)
    ]


MIXED_IMAGES = crop_images((120, 160), (160, 90), (100, 100))
OTHER_IMAGES = crop_images((70, 150), (150, 140), (33, 47))


@pytest.fixture(scope="module")
def get_case(tmp_path_factory):
    """Get a shrunk case by its name."""

    @cache
    def make_case(name):
        case = CASES[name](CLASS_COUNT, tmp_path_factory.mktemp("case"))
        case.config = replace(case.config, **SMALL | OVERRIDES[name])
        if case.fusion_config is not None:
            case.fusion_config = replace(case.fusion_config, proposer_size=128)
        case.build_model(case.build_encoder(CPU), CPU)  # Creates the weights outside the simulated device.
        return case

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(owlvit, "_DEPTH", 0)
        monkeypatch.setattr(resnet, "_STAGE_BLOCK_COUNTS", (1, 1, 1, 1))
        yield make_case


@pytest.fixture
def build_model(get_case):
    """Build a shrunk case's model on a device."""

    def build(name, device_config=CPU):
        case = get_case(name)
        return case.build_model(case.build_encoder(device_config), device_config)

    return build


def make_program(model, thresholds=None, batch_size=3):
    """Create a program with some spare capacity for both lists of images."""
    lengths = {}
    with record_lengths(lengths):
        model.detect(MIXED_IMAGES + OTHER_IMAGES, thresholds=thresholds)
    return StaticProgram(model, thresholds, batch_size, {name: length + 2 for name, length in lengths.items()})


def warm_up(engine, images=MIXED_IMAGES):
    for _ in range(WARM_UP_BATCH_COUNT):
        engine(images)
    return engine


def assert_same_detections(actual_results, expected_results, tolerance=1e-4):
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert len(expected.labels) > 0
        assert actual.labels.tolist() == expected.labels.tolist()
        torch.testing.assert_close(actual.scores, expected.scores, atol=tolerance, rtol=0)
        torch.testing.assert_close(actual.boxes, expected.boxes, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", OVERRIDES)
def test_program_equals_the_eager_path_on_mixed_sizes_and_partial_batches(build_model, name):
    model = build_model(name)
    program = make_program(model)
    tolerance = 3e-3 if name == "devit-s-fitted" else 1e-4  # Static crops have no intermediate rounding.
    for images in (MIXED_IMAGES, OTHER_IMAGES[1:]):
        assert_same_detections(program(images), model.detect(images), tolerance)


def test_program_applies_thresholds_and_negatives(build_model):
    model = build_model("devit-s")
    thresholds = torch.tensor([0.01, 0.6, 0.99])
    model.heads.skip_unlikely_pairs(thresholds)
    classes = model.prototypes.classes
    negative_filter = NegativeFilter(classes[:1], classes[1:], torch.tensor([1, 2]))
    model = NegativeFilterModel(model.encoder, model.heads, CPU, model.prototypes, model, negative_filter)
    expected = model.detect(MIXED_IMAGES, thresholds=thresholds)
    assert max(len(detections.labels) for detections in expected) > SMALL["max_detections"]
    assert_same_detections(make_program(model, thresholds)(MIXED_IMAGES), expected)


@pytest.mark.parametrize("name", OVERRIDES)
def test_batch_synchronizes_once_and_its_graph_copies_nothing_from_the_host(build_model, name):
    capacities = make_program(build_model(name)).capacities
    thresholds = torch.full([CLASS_COUNT], 0.999)
    with SimulatedDevice() as device:
        model = build_model(name, DeviceConfig(DEVICE, torch.float32))
        model.heads.skip_unlikely_pairs(thresholds)
        program = StaticProgram(model, thresholds, 3, capacities | {"likely pairs": 20})
        initial_count = device.synchronization_count
        assert len(program(MIXED_IMAGES)) == 3
        assert device.synchronization_count == initial_count + 1
        upload_count = device.upload_count
        program._run()
        assert device.upload_count == upload_count


def test_model_compiles_to_one_graph_once_for_all_image_sizes(build_model):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    model = build_model("devit-s-single")
    engine = StaticShapeEngine(model, None)
    engine.compile_backend = record_graph
    warm_up(engine)(MIXED_IMAGES)
    assert (engine.static_batch_count, graphs) == (1, [])  # A short run does not compile.

    engine.compile_after_seconds = 0
    engine(MIXED_IMAGES)
    for images in (OTHER_IMAGES, MIXED_IMAGES[::-1], OTHER_IMAGES[:1]):
        assert_same_detections(engine(images), model.detect(images))
    assert (engine.static_batch_count, len(graphs)) == (4, 1)


def test_failed_compilation_keeps_the_uncompiled_program(build_model, monkeypatch, caplog):
    def fail_tracing(function):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr("torch.fx.experimental.proxy_tensor.make_fx", fail_tracing)
    engine = warm_up(StaticShapeEngine(build_model("devit-s"), None))
    engine.compile_backend = "inductor"
    engine.compile_after_seconds = 0
    assert_same_detections(engine(MIXED_IMAGES), engine(MIXED_IMAGES))
    assert engine.static_batch_count == 1
    assert "no C compiler" in caplog.text


def test_batch_that_overflows_runs_eagerly_until_the_program_is_enlarged(build_model):
    model = build_model("devit-s-fitted")
    engine = warm_up(StaticShapeEngine(model, None), crop_images((40, 60)))
    large_images = crop_images((120, 160))
    expected = model.detect(large_images)
    static_batch_counts = []
    for _ in range(3):
        assert_same_detections(engine(large_images), expected, 3e-3)
        static_batch_counts.append(engine.static_batch_count)
    assert static_batch_counts == [0, 0, 1]


@pytest.mark.parametrize("name", ["refined boxes", "classified pairs", "classes"])
def test_program_gives_no_result_if_a_capacity_is_too_small(build_model, name):
    program = make_program(build_model("devit-s"))
    program.capacities = program.capacities | {name: 1}
    assert program(MIXED_IMAGES) is None


def test_program_gives_no_result_for_non_finite_values(build_model):
    model = build_model("devit-s")
    program = make_program(model)
    model.heads.classifier.one_vs_rest.readout.bias.fill_(torch.nan)
    assert program(MIXED_IMAGES) is None


@pytest.mark.parametrize(("fault", "reason"), [("wrong boxes", "reproduces 0%"), ("error", "RuntimeError: capture")])
def test_faulty_program_is_never_used_and_its_reason_is_logged(build_model, monkeypatch, caplog, fault, reason):
    model = build_model("devit-s")
    detect_padded = type(model).detect_padded

    def detect_with_fault(*arguments):
        if fault == "error":
            raise RuntimeError("capture")
        batch = detect_padded(*arguments)
        return replace(batch, boxes=batch.boxes + 1)

    monkeypatch.setattr(type(model), "detect_padded", detect_with_fault)
    engine = warm_up(StaticShapeEngine(model, None))
    assert compute_agreement(engine(MIXED_IMAGES), model.detect(MIXED_IMAGES)) == 1
    assert engine.static_batch_count == 0
    assert reason in engine.fallback_reason
    assert engine.fallback_reason in caplog.text


def test_benchmark_passes_for_a_bank_with_merged_adapters(get_case):
    results = check_engine(get_case("devit-s-fitted"), CPU, batch_size=1, pass_count=1, compile_backend=None)
    assert [(result.mode, result.failure) for result in results] == [("eager", None), ("static", None)]
