"""Listening sockets and their URLs."""

import socket

from devit_model.errors import UserError


def open_listener(host: str, port: int) -> socket.socket:
    """Listen on an address that no other process uses.

    Args:
        host: The address to listen on.
        port: The requested port, or 0 for any.

    Returns:
        The socket.

    Raises:
        UserError: The address cannot be bound.
    """
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port}: {error}; choose another --host or --port") from error


def format_base_url(host: str, port: int) -> str:
    """Format the URL of an HTTP server at `host` and `port`."""
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
