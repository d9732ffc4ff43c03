"""Run a review's editor in this process."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jobs.serve.sockets import format_base_url, open_listener
from prototypes.progress import ProgressCallback, ignore_progress
from prototypes.settings import validate_settings
from prototypes.storage import StoragePath, Url

if TYPE_CHECKING:
    from starlette.types import ASGIApp


@contextmanager
def reviewing(
    out: Url,
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    images: Url | None = None,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> Iterator[str]:
    """Serve the editor on some images of a run, for the duration of a `with` block. Corrections go into the run.

    Args:
        out: The output directory of `label`.
        host: The address to listen on. Any but loopback requires DEVIT_TOKEN.
        port: The port to listen on. 0 selects a free one.
        images: The directory to which the collection has moved, if it has.
        progress: Receives progress updates.
        **settings: `count`, `strategy` and `seed`, which select the images as for `review`.

    Yields:
        The page's URL. The page prompts for the result of `get_service_token`, unless `#token=TOKEN` is appended.

    Raises:
        UserError: A setting is invalid, the port is in use, or there is no image to review.

    >>> with reviewing("labels", count=50, strategy="random") as url:
    ...     input(f"Open {url}/#token={get_service_token()}, and press Enter when you are done.")
    """
    from jobs.editor.app import create_review_app  # Importing FastAPI is slow, so `import devit` defers it.
    from jobs.editor.derived_files import DerivedFileWriter
    from jobs.editor.session import ReviewSession
    from jobs.output.directory import OutputDirectory
    from jobs.output.finalize import finalize_output
    from jobs.review.strategies import ReviewSettings, select_review_rows
    from jobs.serve.api.auth import check_listen_address
    from jobs.serve.tokens import load_access_token

    review_settings = validate_settings(ReviewSettings, settings)
    token = load_access_token()
    check_listen_address(host, token)
    output = OutputDirectory.open(out)
    with open_listener(host, port) as listener:
        finalize_output(output, progress)  # Upgrades an older format, before the first correction.
        output = output.reload()
        rows = select_review_rows(output, review_settings, progress)
        writer = DerivedFileWriter(output)
        images_prefix = StoragePath.from_url(images).url if images else None
        session = ReviewSession(output, rows, images_prefix, writer.mark_stale)
        try:
            with writer, run_application(create_review_app(session, token), listener) as url:
                yield url
        finally:
            finalize_output(output.reload(), progress)


@contextmanager
def run_application(app: ASGIApp, listener: socket.socket) -> Iterator[str]:
    """Serve `app` on `listener` from a thread, and yield its base URL. Open requests complete before the block ends."""
    import uvicorn

    url = format_base_url(*listener.getsockname()[:2])
    # asyncio sets this only on sockets with an explicit protocol. Without it, each small response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
