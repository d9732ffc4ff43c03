"""Run bank builds in the background, so that a build completes even if its client disconnects."""

import asyncio
import contextvars
import dataclasses
import logging
from collections.abc import Callable
from contextlib import suppress

from devit_model.errors import UserError
from jobs.serve.bank_store import DEFAULT_BANK, HEARTBEAT_SECONDS, BankStore
from jobs.serve.errors import ConflictError, OverloadedError, ServiceError, UnavailableError
from jobs.serve.messages import BuildProgress, BuildRequest, BuildResult, ReplicaClient

logger = logging.getLogger("devit")

MAX_BUILDS = 4  # Running or queued. Each holds its upload in memory.
_RETRY_SECONDS = 10

type BuildTask = asyncio.Task[list[str] | Exception]


class BuildScheduler:
    """Starts builds through `replicas`, and records their state in `store`."""

    def __init__(self, store: BankStore, replicas: ReplicaClient) -> None:
        self.tasks: set[BuildTask] = set()
        self._store = store
        self._replicas = replicas
        self._admission_lock = asyncio.Lock()

    async def start_build(
        self,
        name: str,
        request: BuildRequest,
        replace: bool,
        *,
        is_polled: bool,
        on_stored: Callable[[BuildResult], None] | None = None,
    ) -> BuildTask:
        """Claim a bank's name and start its build.

        Args:
            name: The bank's name.
            request: The examples and the options. The model is that of the default bank, if there is one.
            replace: Whether a bank of that name may exist.
            is_polled: Whether the client polls the bank's status, so that a failure must be recorded.
            on_stored: Called in a thread once the bank is stored, before its status becomes `ready`.

        Returns:
            A task whose result is the build's notes, or the exception that it failed with.

        Raises:
            OverloadedError: `MAX_BUILDS` builds are in progress.
            ConflictError: The name is unavailable.
        """
        if self._store.has_default:
            default_source = await asyncio.to_thread(self._store.get_source, DEFAULT_BANK)
            default_bank = await self._replicas.describe_bank(default_source)
            request = dataclasses.replace(request, model=default_bank.model.name)
        async with self._admission_lock:
            if len(self.tasks) >= MAX_BUILDS:
                raise OverloadedError(f"{MAX_BUILDS} banks are being built; try again later", _RETRY_SECONDS)
            await asyncio.to_thread(self._store.claim_name, name, replace)
            # When a client disconnects, Serve cancels the calls that were made in its request's context.
            build = self._run_build(name, request, is_polled, on_stored)
            task = asyncio.create_task(build, context=contextvars.Context())
            self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def _run_build(
        self, name: str, request: BuildRequest, is_polled: bool, on_stored: Callable[[BuildResult], None] | None
    ) -> list[str] | Exception:
        try:
            result = await self._call_replica(name, request)
            if result:
                await asyncio.to_thread(self._store.write_bank, name, result.content)
                if on_stored:
                    await asyncio.to_thread(on_stored, result)
        except Exception as error:
            message = str(error)
            if not isinstance(error, UserError | ServiceError):
                logger.exception("Building the bank %s failed.", name)
                message = "the build crashed; see the service's log"
            if is_polled:
                await asyncio.to_thread(self._store.write_failure, name, message)
            else:
                await asyncio.to_thread(self._store.release_name, name)
            return error
        await asyncio.to_thread(self._store.release_name, name)
        return result.notes if result else ConflictError(f"the build of {name} was cancelled")

    async def _call_replica(self, name: str, request: BuildRequest) -> BuildResult | None:
        """Run the build, and write its heartbeats. The result is None if it is cancelled."""
        progress = None

        def store_progress(new_progress: BuildProgress) -> None:
            nonlocal progress
            progress = new_progress

        call = asyncio.create_task(self._replicas.build_bank(request, store_progress))
        try:
            while True:
                await asyncio.wait([call], timeout=HEARTBEAT_SECONDS)
                with suppress(UnavailableError):  # One missed heartbeat must not abort a long fit.
                    if await asyncio.to_thread(self._store.write_heartbeat, name, progress):
                        return None
                if call.done():
                    return call.result()
        finally:
            call.cancel()
