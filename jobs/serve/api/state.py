"""The state that the routes share."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request
from pydantic import AfterValidator, Field

from jobs.serve.bank_store import NAME_PATTERN, NAME_RULE, BankStore, is_valid_name
from jobs.serve.build_scheduler import BuildScheduler
from jobs.serve.image_fetcher import ImageFetcher
from jobs.serve.label_studio.images import TaskImageFetcher
from jobs.serve.limits import MemoryBudget
from jobs.serve.messages import BankSource, ReplicaClient
from jobs.serve.projects.candidates import CandidateCache
from jobs.serve.projects.store import ProjectStore
from jobs.serve.settings import ServiceSettings


class AppState:
    """The components of one gateway.

    Args:
        settings: The service's settings.
        replicas: The client of the replicas.
        label_studio_key: Label Studio's API key, if any.
    """

    def __init__(self, settings: ServiceSettings, replicas: ReplicaClient, label_studio_key: str | None) -> None:
        self.settings = settings
        self.replicas = replicas
        self.store = BankStore(settings)
        self.build_scheduler = BuildScheduler(self.store, replicas)
        self.projects = ProjectStore(self.store.directory)
        self.candidate_cache = CandidateCache(replicas)
        self.threshold_lock = asyncio.Lock()  # Setting a threshold rewrites the bank's file.
        self.memory_budget = MemoryBudget()
        self.image_fetcher = ImageFetcher(settings.allow_url)
        self.task_image_fetcher = TaskImageFetcher(settings, label_studio_key)

    async def get_bank_source(self, name: str) -> BankSource:
        """Call `BankStore.get_source` for `name` without blocking the event loop."""
        return await asyncio.to_thread(self.store.get_source, name)


async def _get_app_state(request: Request) -> AppState:
    return request.app.state.components


def _validate_name(name: str) -> str:
    if not is_valid_name(name):
        raise ValueError(NAME_RULE)
    return name


State = Annotated[AppState, Depends(_get_app_state)]
BankName = Annotated[str, AfterValidator(_validate_name), Field(json_schema_extra={"pattern": NAME_PATTERN})]
Thresholds = dict[str, Annotated[float, Field(gt=0, le=1)]]
