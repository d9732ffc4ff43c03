"""Run detection for many banks on one copy of the pretrained networks."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from devit_model.errors import UserError
from jobs.serve.errors import redact_server_error
from jobs.serve.messages import BankDescription, BankSource, DetectRequest, DetectResult, is_fitted_bank
from prototypes.annotations.structures import get_class_key
from prototypes.bank.bank import load_bank
from prototypes.inference.detector import Detections, Detector
from prototypes.inference.device_decoding import InputImage

_DETECTOR_CACHE_SIZE = 8
_MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class PreparedRequest:
    """A validated request with its decoded image."""

    detector: Detector
    fingerprint: str
    image: InputImage
    min_score: float | None
    class_names: frozenset[str]

    def make_result(self, candidates: Detections) -> DetectResult:
        """Select the accepted detections of the requested classes among the image's `candidates`."""
        # All classes compete first. Otherwise, an object of an excluded class would get its second-best label.
        accepted = self.detector.select_accepted(candidates, self.min_score)
        selected = accepted.where(np.array([label in self.class_names for label in accepted.labels], dtype=bool))
        return DetectResult(self.fingerprint, selected.width, selected.height, selected.records())


class DetectorPool:
    """Caches one detector for each recently used bank. The detectors share their backbones where they can.

    Args:
        settings: The keyword arguments for `Detector`.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._base_detector: Detector | None = None
        self._load_lock = threading.Lock()
        self._get_cached_detector = lru_cache(_DETECTOR_CACHE_SIZE)(self._load_detector)

    def get_detector(self, source: BankSource, masks: bool | None = None) -> tuple[Detector, str]:
        """Get a bank's detector, and load it if it is not cached.

        Args:
            source: The bank.
            masks: Whether the detector adds masks. None selects the service's setting.

        Returns:
            The detector and the bank's fingerprint.

        Raises:
            UserError: The bank or its model cannot be loaded. The message contains no path.
        """
        try:
            return self._get_cached_detector(source, self._settings["masks"] if masks is None else masks)
        except UserError as error:
            raise UserError(redact_server_error(f"bank {source.name}", error)) from error

    def describe_bank(self, source: BankSource) -> BankDescription:
        """Get the fingerprint, model and classes of the bank `source`."""
        detector, fingerprint = self.get_detector(source)
        header = detector.bank.header
        return BankDescription(fingerprint, header.model, header.classes, is_fitted_bank(header))

    def prepare_request(self, image: bytes, request: DetectRequest) -> PreparedRequest:
        """Validate a request and decode its image, so that bad input fails before it joins a batch.

        Args:
            image: The encoded image. The bank's detector decodes it, because the bank selects the bands.
            request: The bank and the options.

        Returns:
            The input of `run_batch`.

        Raises:
            UserError: The bank cannot be loaded, lacks a requested class, or the image cannot be decoded.
        """
        detector, fingerprint = self.get_detector(request.bank, request.masks)
        names_by_key = {get_class_key(record.name): record.name for record in detector.bank.classes}
        for name in request.classes:
            if get_class_key(name) not in names_by_key:
                listed_names = ", ".join(list(names_by_key.values())[:_MAX_LISTED_CLASSES])
                raise UserError(f"the bank has no class {name!r}; it has {listed_names}. For several, repeat classes=")
        class_names = frozenset(
            [names_by_key[get_class_key(name)] for name in request.classes] or names_by_key.values()
        )
        return PreparedRequest(detector, fingerprint, detector.decode_image(image), request.min_score, class_names)

    def run_batch(self, requests: Sequence[PreparedRequest]) -> list[DetectResult | Exception]:
        """Run one forward pass for each detector.

        Args:
            requests: Requests for any banks.

        Returns:
            Each request's result, or the exception that it failed with.
        """
        indices_by_detector = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_detector[request.detector].append(index)
        results: dict[int, DetectResult | Exception] = {}
        for indices in indices_by_detector.values():
            results |= zip(indices, _run_detector([requests[index] for index in indices]), strict=True)
        return [results[index] for index in range(len(requests))]

    def _load_detector(self, source: BankSource, masks: bool) -> tuple[Detector, str]:
        bank = load_bank(source.files, source.model, source.classes)
        with self._load_lock:
            if self._base_detector is None:
                detector = Detector(bank, None, **self._settings | {"masks": masks})
                self._base_detector = detector
            else:
                detector = self._base_detector.with_bank(bank, masks=masks)
        return detector, bank.compute_fingerprint()


def _run_detector(requests: list[PreparedRequest]) -> list[DetectResult | Exception]:
    """If the batch fails, rerun each image separately, so that only the failing one gets the error."""
    try:
        candidates = requests[0].detector.candidates([request.image for request in requests])
    except Exception as error:
        if len(requests) == 1:
            return [error]
        return [result for request in requests for result in _run_detector([request])]
    return [request.make_result(detections) for request, detections in zip(requests, candidates, strict=True)]
