"""`devit serve`, and the server of `devit review --serve`."""

import signal
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Annotated, Any

from typer import Option

from jobs.cli.options import Command, JsonOption, add_settings_options
from jobs.cli.printing import print_json
from jobs.serve.settings import ServiceSettings
from jobs.terminal import show_progress_bars

HostOption = Annotated[str, Option(help="An address other than loopback needs a token in DEVIT_TOKEN.")]
PortOption = Annotated[int, Option(help="0 selects a free port.")]


@add_settings_options(ServiceSettings, authors_fields={"model", "classes"})
def run_serve(
    host: HostOption = "127.0.0.1", port: PortOption = 8000, as_json: JsonOption = False, **settings: Any
) -> None:
    """Detect over HTTP, with an editor to draw examples and to build banks."""
    from jobs.serve.running import serving

    with serving(host, port, **settings) as url:
        _serve_until_interrupted(url, as_json)


def run_review_server(output_directory: str, host: str, port: int, as_json: bool, **options: Any) -> None:
    """Serve the editor on `output_directory` at `host` and `port` until interrupted. `reviewing` gets `options`."""
    from jobs.editor.running import reviewing

    with ExitStack() as stack:
        with show_progress_bars() as progress:
            url = stack.enter_context(reviewing(output_directory, host, port, progress=progress, **options))
        print("Each correction is saved as you make it. Press Ctrl-C when you are done.", file=sys.stderr)
        _serve_until_interrupted(url, as_json)


def _serve_until_interrupted(url: str, as_json: bool) -> None:
    from jobs.serve.tokens import load_access_token

    token = load_access_token()
    # A browser does not send the fragment, so the token reaches no access log.
    page_url = f"{url}/#token={token.value}" if token.is_generated else f"{url}/"
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if as_json:
            print_json({"url": url, "page_url": page_url, "token_file": token.path and str(token.path)})
        else:
            print(f"Serving at {url}")
            print(f"Open the page at {page_url}")
            if token.is_generated:
                print(f"The token is in {token.path}")
        sys.stdout.flush()
        threading.Event().wait()


COMMANDS: dict[str, Command] = {"serve": run_serve}
