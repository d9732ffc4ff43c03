"""The replica that builds banks from uploads. It is a separate process, so that detection continues."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import torch

from devit_model.errors import UserError
from jobs.runtime.ray_compat import bind_replica_to_loopback
from jobs.serve.deployments.resources import get_default_thread_count
from jobs.serve.deployments.upload import stage_upload
from jobs.serve.errors import redact_server_error
from jobs.serve.messages import BuildProgress, BuildRequest, BuildResult
from jobs.serve.settings import ServiceSettings
from prototypes.annotations.reading import read_annotations
from prototypes.bank.models import DEFAULT_MODEL
from prototypes.builders.build import build_bank
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.support.cache import EncoderCache
from prototypes.support.dataset import SupportSet

_PROGRESS_INTERVAL_SECONDS = 0.5


class _BuildCancelledError(Exception):
    """Raised from the progress callback, to stop a build."""


class BuildReplica:
    """Serves `build_uploaded_bank`, with a cache of encoded images that all of its builds share."""

    def __init__(self, settings: ServiceSettings) -> None:
        bind_replica_to_loopback()
        self._settings = settings
        self._thread_count = settings.threads or get_default_thread_count()
        self._cache = EncoderCache()
        self._executor = ThreadPoolExecutor(1)  # The next build waits until a cancelled one has stopped.

    async def build_bank(self, request: BuildRequest) -> AsyncIterator[BuildProgress | BuildResult | UserError]:
        """Run `request`, and yield its progress and then its result. Closing the stream stops the build.

        A `UserError` is yielded, because Ray would wrap a raised one in a traceback.
        """
        is_closed = False
        progress = None

        def report_progress(stage: str, completed_count: int, total_count: int) -> None:
            nonlocal progress
            if is_closed:
                raise _BuildCancelledError
            progress = BuildProgress(stage, completed_count, total_count)

        future = asyncio.wrap_future(self._executor.submit(self._run_build, request, report_progress))
        try:
            while not future.done():
                if progress:
                    yield progress
                await asyncio.wait([future], timeout=_PROGRESS_INTERVAL_SECONDS)
            yield future.result()
        finally:
            is_closed = True
            future.cancel()

    def _run_build(self, request: BuildRequest, progress: ProgressCallback) -> BuildResult | UserError:
        torch.set_num_threads(self._thread_count)
        try:
            return build_uploaded_bank(request, self._settings, progress, self._cache)
        except UserError as error:
            return error


def build_uploaded_bank(
    request: BuildRequest,
    settings: ServiceSettings,
    progress: ProgressCallback = ignore_progress,
    cache: EncoderCache | None = None,
) -> BuildResult:
    """Build a bank from a client's examples.

    Args:
        request: The examples and the options.
        settings: Their device, precision and bands apply to the build.
        progress: Receives progress updates.
        cache: Holds the encoded images of earlier builds.

    Returns:
        The bank file, the notes from reading the annotations, and the examples that may be mislabeled.

    Raises:
        UserError: The examples are invalid, or the model cannot be loaded. The message contains no server path.
    """
    options = settings.model_dump(include={"device", "precision", "bands"})
    options |= {"model": request.model or DEFAULT_MODEL, "fit": request.fit, "images": request.image_directory}
    with stage_upload(request.files) as upload:
        annotations = read_annotations(upload)
        # The annotation readers trust their input, so their result is checked too. The service itself names a
        # project's images.
        locations = [] if request.image_directory else SupportSet(annotations).locations
        if not all(location.url.startswith(f"{upload.url}/") for location in locations):
            raise UserError("the annotations name an image that is not in the upload")
        try:
            bank = build_bank(upload, progress=progress, cache=cache, **options)
        except UserError as error:
            if upload.url in str(error) and not request.image_directory:  # It is about one of the client's files.
                raise
            raise UserError(redact_server_error("the build failed", error)) from error
        bank_file = upload / ".bank"
        bank.save(bank_file)
        label_issues = bank.validation_report.label_issues if bank.validation_report else []
        return BuildResult(bank_file.read(), [upload.strip_root(note) for note in annotations.notes], label_issues)
