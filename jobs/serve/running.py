"""Run the service on the current Ray cluster, or on a private one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from devit_model.errors import UserError
from jobs.runtime.cluster import can_autoscale, connect_to_ray
from jobs.runtime.ray_compat import PROXY_READY_TIMEOUT_VARIABLE, get_listen_address
from jobs.serve.sockets import format_base_url, open_listener

APPLICATION_NAME = "devit"
# Serve kills a proxy after three readiness timeouts. Its default of 5 s is too short on a busy machine.
_READY_TIMEOUT_SECONDS = "20"
_REMOTE_USER_ERROR = re.compile(rf"^{UserError.__module__}\.{UserError.__name__}: (.+)$", re.MULTILINE)


@contextmanager
def serving(host: str = "127.0.0.1", port: int = 8000, **settings: Any) -> Iterator[str]:
    """Run the service for the duration of a `with` block. `get_service_token` returns its token.

    Args:
        host: The address to listen on. Any but loopback requires DEVIT_TOKEN.
        port: The port to listen on. 0 selects a free one.
        **settings: The fields of `ServiceSettings`.

    Yields:
        The service's base URL.

    Raises:
        UserError: A setting is invalid, the port is in use, or a replica cannot load the model on its device.
    """
    import ray  # Importing Ray takes a second, so `import devit` defers it.
    from ray import serve

    from jobs.serve.api.auth import check_listen_address
    from jobs.serve.app import LOGGING_CONFIG, bind_deployments, load_configuration
    from jobs.serve.deployments.resources import plan_replicas
    from jobs.serve.proxy import PROXY_ENVIRONMENT

    service_settings, secrets = load_configuration(settings)
    check_listen_address(host, secrets.token)
    with connect_to_ray():
        resources = ray.cluster_resources()
        if not can_autoscale():  # Ray would wait indefinitely for replicas that do not fit.
            plan_replicas(service_settings.model_copy(update={"max_replicas": None}), resources)
        application = bind_deployments(service_settings, secrets, resources)
        if other_applications := ", ".join(serve.status().applications):
            raise UserError(f"Serve already runs {other_applications} on this cluster; use `serve deploy` to join it")
        ready_timeout = os.environ.get(PROXY_READY_TIMEOUT_VARIABLE, _READY_TIMEOUT_SECONDS)
        controller_environment = PROXY_ENVIRONMENT | {PROXY_READY_TIMEOUT_VARIABLE: ready_timeout}
        # Serve would share a port with another Serve instance, and split the requests.
        with open_listener(host, port) as listener:
            port = listener.getsockname()[1]
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": host, "port": port},
            logging_config=LOGGING_CONFIG,
            controller_options={"runtime_env": {"env_vars": controller_environment}},
        )
        try:
            host, port = get_listen_address()
            check_listen_address(host, secrets.token)
            with _convert_replica_errors():
                serve.run(application, name=APPLICATION_NAME)
            yield format_base_url(host, port)
        finally:
            serve.delete(APPLICATION_NAME)
            if not serve.status().applications:
                serve.shutdown()


@contextmanager
def _convert_replica_errors() -> Iterator[None]:
    """Serve reports an exception in a replica's constructor only as the text of its traceback."""
    try:
        yield
    except RuntimeError as error:
        if messages := _REMOTE_USER_ERROR.findall(str(error)):
            raise UserError(f"a replica cannot start: {messages[-1]}") from error
        raise
