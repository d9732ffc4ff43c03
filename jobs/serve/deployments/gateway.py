"""The HTTP deployment. It loads no model, so it responds immediately however busy the replicas are."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from devit_model.errors import UserError
from jobs.runtime.ray_compat import bind_replica_to_loopback, get_listen_address
from jobs.serve.api.app import create_app
from jobs.serve.api.auth import check_listen_address
from jobs.serve.api.state import AppState
from jobs.serve.errors import OverloadedError, UnavailableError
from jobs.serve.messages import (
    BankDescription,
    BankSource,
    BuildProgress,
    BuildRequest,
    BuildResult,
    DetectRequest,
    DetectResult,
)
from jobs.serve.settings import ServiceSettings
from jobs.serve.tokens import AccessToken

_REPLICA_TIMEOUT_SECONDS = 300
_MAX_ATTEMPTS = 2  # No more, because the request itself may be what crashes the replica.
_DESCRIPTION_CACHE_SIZE = 256


@dataclass(frozen=True)
class Secrets:
    """The credentials that the gateway needs. They come from the environment, never from the settings."""

    token: AccessToken
    label_studio_key: str | None = field(default=None, repr=False)


class Gateway:
    """The ingress deployment.

    Args:
        settings: The service's settings.
        secrets: The access token, and Label Studio's API key.
        detector: The handle of the `DetectionReplica` deployment.
        builder: The handle of the `BuildReplica` deployment.

    Raises:
        UserError: Serve listens on an external address, and the token is generated.
    """

    def __init__(self, settings: ServiceSettings, secrets: Secrets, detector: Any, builder: Any) -> None:
        host, _ = get_listen_address()
        check_listen_address(host, secrets.token)
        bind_replica_to_loopback()
        self._token = secrets.token
        self._state = AppState(settings, ServeReplicaClient(detector, builder), secrets.label_studio_key)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._state, self._token)


class ServeReplicaClient:
    """Implements `ReplicaClient` with Serve's handles of the `detector` and `builder` deployments."""

    def __init__(self, detector: DeploymentHandle, builder: DeploymentHandle) -> None:
        self._detector = detector
        self._builder = builder
        self._pending_detection_count = 0
        self._descriptions: dict[BankSource, BankDescription] = {}
        # Slow storage can occupy every thread of the default executor, and readiness checks must not wait for it.
        self._status_executor = ThreadPoolExecutor(1)

    async def detect(self, image: bytes, request: DetectRequest) -> DetectResult:
        self._pending_detection_count += 1
        try:
            is_only_request = self._pending_detection_count == 1
            return await _call_replica(self._detector.detect.remote, image, request, is_only_request)
        finally:
            self._pending_detection_count -= 1

    async def describe_bank(self, bank: BankSource) -> BankDescription:
        # Cached, because Label Studio requests it before every prediction, with a timeout of three seconds.
        if bank not in self._descriptions:
            if len(self._descriptions) >= _DESCRIPTION_CACHE_SIZE:
                self._descriptions.clear()
            self._descriptions[bank] = await _call_replica(self._detector.describe_bank.remote, bank)
        return self._descriptions[bank]

    async def build_bank(self, request: BuildRequest, on_progress: Callable[[BuildProgress], None]) -> BuildResult:
        async def stream_build() -> BuildResult | UserError:
            messages: Any = self._builder.options(stream=True).build_bank.remote(request)
            try:
                async for message in messages:
                    if isinstance(message, BuildProgress):
                        on_progress(message)
            except asyncio.CancelledError:
                messages.cancel()
                raise
            return message

        return await _call_replica(stream_build, timeout_seconds=None)

    async def count_replicas(self) -> int:
        status = await asyncio.wrap_future(self._status_executor.submit(serve.status))
        deployment = status.applications[self._detector.app_name].deployments[self._detector.deployment_name]
        replica_counts: dict[Any, int] = deployment.replica_states
        return replica_counts.get("RUNNING", 0)


async def _call_replica(
    method: Callable[..., Any], *arguments: Any, timeout_seconds: float | None = _REPLICA_TIMEOUT_SECONDS
) -> Any:
    """Call a replica's method, and retry on another replica if the first one dies."""
    for _ in range(_MAX_ATTEMPTS):
        try:
            async with asyncio.timeout(timeout_seconds):
                result = await method(*arguments)
        except RayActorError:
            continue
        except BackPressureError as error:
            raise OverloadedError("the queue is full; try again shortly") from error
        except (DeploymentUnavailableError, TimeoutError) as error:
            raise UnavailableError("no replica responds; see the service's log") from error
        if isinstance(result, UserError):
            raise result
        return result
    raise UnavailableError(f"{_MAX_ATTEMPTS} replicas crashed on this request; see the service's log")
