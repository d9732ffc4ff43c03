"""Export a student as one ONNX file."""

import json
import logging
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch

from devit_model.backends.device import DeviceConfig
from devit_model.backends.onednn import use_portable_operators
from devit_model.errors import UserError
from devit_model.models.student.domain_filter import DOMAIN_PREFIX
from devit_model.models.student.model import load_adapted_proposer, load_frozen_proposer
from devit_model.models.student.standalone import INPUT_NAME, OUTPUT_NAMES, StandaloneStudent
from devit_model.registry import get_capabilities
from devit_model.state_dicts import strip_key_prefix
from devit_model.version import __version__
from prototypes.bank.bank import Bank, load_bank
from prototypes.images.bands import format_bands
from prototypes.storage import StoragePath, Url
from prototypes.structures.acceptance import SAME_OBJECT_IOU

if TYPE_CHECKING:
    import onnx

logger = logging.getLogger("devit")

FORMAT_VERSION = 1  # Of the inputs, the outputs and the metadata.
_SUFFIX = ".onnx"
_OPSET_VERSION = 20
_EXAMPLE_SHAPE = (2, 480, 640, 3)


def export_bank(bank: Bank | Url, to: Url, *, format: str = "onnx") -> int:
    """Export a student as a standalone detector, with its preprocessing, NMS, thresholds and class names.

    Args:
        bank: A student from `distill`, or its file.
        to: The file to write. Its name must end in ".onnx", so that no other kind of file is overwritten.
        format: Only "onnx".

    Returns:
        The size of the file in bytes.

    Raises:
        UserError: If `bank` is not a student, an argument is invalid, or the `onnx` extra is not installed.

    >>> export_bank("student.safetensors", "model.onnx")
    """
    file = StoragePath.from_url(to)
    if format.lower() != "onnx":
        raise UserError(f"--format {format}: the only format of a bank export is onnx")
    if not file.name.lower().endswith(_SUFFIX):
        raise UserError(f"{file}: the name of an ONNX file must end in {_SUFFIX}")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError("ONNX export needs the packages onnx and onnxscript; install devit with the extra `onnx`")
    bank = bank if isinstance(bank, Bank) else load_bank(bank)
    if not get_capabilities(bank.model.config).onnx_export:
        raise UserError("only a student can be exported; make one from this bank with `devit distill`")

    with use_portable_operators():
        model = _trace_student(bank)
    _add_class_names(model, [record.name for record in bank.classes])
    _add_metadata(model, bank)
    if bank.tiling_config and bank.tiling_config.tile:
        logger.warning(f"This student runs on tiles. Give the ONNX model crops of {bank.tiling_config.tile} pixels.")
    data = model.SerializeToString()
    file.write(data)
    return len(data)


def _trace_student(bank: Bank) -> onnx.ModelProto:
    frozen_proposer = load_frozen_proposer(bank.model.state, DeviceConfig(torch.device("cpu"), torch.float32))
    proposer = load_adapted_proposer(frozen_proposer, bank.fitted_state, len(bank.classes)).requires_grad_(False)
    proposer.merge_adapters(frozen_proposer)
    thresholds = torch.tensor([record.threshold for record in bank.classes])
    size = bank.model.config.max_size
    domain_state = strip_key_prefix(DOMAIN_PREFIX, bank.fitted_state)
    module = StandaloneStudent(
        frozen_proposer, proposer, bank.prototypes, domain_state, size, thresholds, SAME_OBJECT_IOU
    )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They concern the exporter's internals.
        program = torch.onnx.export(
            module.eval(),
            (torch.zeros(_EXAMPLE_SHAPE, dtype=torch.uint8),),
            input_names=[INPUT_NAME],
            output_names=OUTPUT_NAMES,
            dynamic_shapes=({0: "batch_size", 1: "height", 2: "width"},),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _add_class_names(model: onnx.ModelProto, class_names: list[str]) -> None:
    """Add the output `labels`, which has the class name of each detection."""
    from onnx import TensorProto, helper, numpy_helper

    model.graph.initializer.append(numpy_helper.from_array(np.array(class_names, object), "class_names"))
    model.graph.node.append(helper.make_node("Gather", ["class_names", OUTPUT_NAMES[-1]], ["labels"]))
    model.graph.output.append(helper.make_tensor_value_info("labels", TensorProto.STRING, [None]))


def _add_metadata(model: onnx.ModelProto, bank: Bank) -> None:
    """Describe the bank, and delete the exporter's annotations, whose stack traces contain local paths."""
    from onnx import helper

    graph = model.graph
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.ClearField("metadata_props")
    metadata = {
        "format_version": FORMAT_VERSION,
        "devit_version": __version__,
        "bank": bank.compute_fingerprint(),
        "classes": [record.name for record in bank.classes],
        "thresholds": [record.threshold for record in bank.classes],
        "tile": bank.tiling_config and bank.tiling_config.tile,
        "bands": bank.bands and format_bands(bank.bands),
    }
    helper.set_model_props(model, {"devit": json.dumps(metadata)})
