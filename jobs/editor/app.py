"""The ASGI application of a review: the editor's page, and the routes that it calls."""

from typing import Any

from fastapi import APIRouter, FastAPI

from jobs.editor.session import ReviewAnnotation, ReviewSession
from jobs.serve.annotation import LabeledBox
from jobs.serve.api.admission import AdmissionMiddleware
from jobs.serve.api.auth import AuthMiddleware
from jobs.serve.api.errors import add_error_handlers
from jobs.serve.api.page import create_image_router, mount_page
from jobs.serve.limits import MemoryBudget
from jobs.serve.rendering import ImageRenderer
from jobs.serve.tokens import AccessToken


def create_review_app(session: ReviewSession, token: AccessToken) -> FastAPI:
    """Create the application for `session`. All routes but the page's files require `token`."""
    router = APIRouter(prefix="/v1/review")
    router.include_router(create_image_router(session.locate_image))

    @router.get("")
    def get_review() -> dict[str, Any]:
        output = session.output
        return {"name": output.root.name, "classes": list(output.run.thresholds), "images": session.list_images()}

    @router.get("/images/{image_id}/annotation", response_model_exclude_none=True)
    def get_annotation(image_id: int) -> ReviewAnnotation:
        return session.read_annotation(image_id)

    @router.put("/images/{image_id}/annotation", response_model_exclude_none=True)
    def save_annotation(image_id: int, annotation: ReviewAnnotation) -> ReviewAnnotation:
        return session.save_annotation(image_id, annotation)

    @router.get("/images/{image_id}/suggestions")
    def list_suggestions(image_id: int) -> dict[str, list[LabeledBox]]:
        return {"suggestions": session.list_suggestions(image_id)}

    app = FastAPI(openapi_url=None)
    app.state.renderer = ImageRenderer(session.output.run.settings.bands)
    app.include_router(router)
    mount_page(app, "review")
    add_error_handlers(app)
    app.add_middleware(AdmissionMiddleware, MemoryBudget())
    app.add_middleware(AuthMiddleware, token)
    return app
