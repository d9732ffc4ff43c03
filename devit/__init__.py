"""Label whole collections of images from a few examples."""

from devit_model.errors import UserError
from devit_model.version import __version__
from jobs.audit import audit, select_thresholds
from jobs.batches import DetectBatch
from jobs.bench import run_benchmark as bench
from jobs.compare import compare
from jobs.corrections.banks import build_bank
from jobs.corrections.job import CorrectionSummary, correct
from jobs.demo import run_demo as demo
from jobs.distill.job import distill
from jobs.editor.running import reviewing
from jobs.evaluate.one_shot import evaluate_one_shot
from jobs.evaluate.output import evaluate
from jobs.export import export
from jobs.label.job import LabelPreview, Summary, label, preview_label
from jobs.output.remap import remap
from jobs.output.rethreshold import rethreshold
from jobs.output.status import Status
from jobs.output.status import get_status as status
from jobs.report import report
from jobs.review import review
from jobs.serve.running import serving
from jobs.serve.tokens import get_service_token
from jobs.train.job import train
from prototypes.bank.bank import Bank, load_bank
from prototypes.bank.header import describe_bank
from prototypes.distillation.onnx_export import export_bank
from prototypes.inference.detector import Detections, Detector
from prototypes.support.cache import EncoderCache
from prototypes.support.drawing import draw_examples

__all__ = [
    "Bank",
    "CorrectionSummary",
    "DetectBatch",
    "Detections",
    "Detector",
    "EncoderCache",
    "LabelPreview",
    "Status",
    "Summary",
    "UserError",
    "__version__",
    "audit",
    "bench",
    "build_bank",
    "compare",
    "correct",
    "demo",
    "describe_bank",
    "distill",
    "draw_examples",
    "evaluate",
    "evaluate_one_shot",
    "export",
    "export_bank",
    "get_service_token",
    "label",
    "load_bank",
    "preview_label",
    "remap",
    "report",
    "rethreshold",
    "review",
    "reviewing",
    "select_thresholds",
    "serving",
    "status",
    "train",
]
