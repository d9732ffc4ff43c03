"""Assemble the routes, the page and the middleware into one ASGI application."""

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from devit_model.version import __version__
from jobs.serve.api import banks, detect, label_studio, monitoring, project_banks, project_images, projects
from jobs.serve.api.admission import AdmissionMiddleware
from jobs.serve.api.auth import AuthMiddleware
from jobs.serve.api.errors import ERROR_RESPONSES, add_error_handlers
from jobs.serve.api.page import mount_page
from jobs.serve.api.state import AppState
from jobs.serve.rendering import ImageRenderer
from jobs.serve.tokens import AccessToken


def create_app(state: AppState, token: AccessToken) -> FastAPI:
    """Create the gateway's application.

    Each route has an explicit `name`, which is public: it is the route's Prometheus label, and the prefix of its
    OpenAPI operation id.

    Args:
        state: The components that the routes share.
        token: The token that clients authenticate with.

    Returns:
        The application.
    """
    app = FastAPIOffline(
        title="devit",
        summary="Few-shot object detection.",
        version=__version__,
        redoc_url=None,
        static_url="/docs/assets",
        swagger_ui_parameters={"validatorUrl": None},  # Swagger would send the schema to an external validator.
        responses=ERROR_RESPONSES,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # Only for the schema: `AuthMiddleware` enforces it.
    )
    app.state.components = state
    app.state.renderer = ImageRenderer(state.settings.bands)
    app.state.metrics = monitoring.Metrics()
    for module in (detect, banks, projects, project_images, project_banks, label_studio, monitoring):
        app.include_router(module.router)
    app.include_router(label_studio.router, prefix="/label-studio/{bank}")

    mount_page(app, "projects")
    add_error_handlers(app)
    # The last one added runs first.
    app.add_middleware(AdmissionMiddleware, state.memory_budget)
    app.add_middleware(AuthMiddleware, token)
    app.add_middleware(monitoring.MetricsMiddleware, app.state.metrics)
    return app
