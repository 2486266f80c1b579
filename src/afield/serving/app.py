"""The HTTP routes."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from afield.inference.prediction import RowFormat
from afield.inference.predictor import Predictor
from afield.serving import schemas
from afield.serving.service import Service
from afield.serving.settings import Limits
from afield.version import __version__

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'; frame-ancestors 'none'"
)
Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(model: Predictor, token: str | None = None, limits: Limits | None = None) -> FastAPI:
    """The ASGI application. With a `token`, predictions and details of the model need it."""
    service = Service(model, limits or Limits())
    page = files(__package__).joinpath("page.html").read_text("utf-8")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        service.close()

    def is_allowed(given: HTTPAuthorizationCredentials | None) -> bool:
        sent = given.credentials.encode("latin-1") if given else b""
        return token is None or secrets.compare_digest(sent, token.encode())

    def require_token(given: HTTPAuthorizationCredentials | None) -> None:
        if not is_allowed(given):
            cause = "Send the server's token in the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    app = FastAPI(
        title="afield", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None
    )

    @app.post("/predict", responses=schemas.PREDICT_RESPONSES, openapi_extra=schemas.PREDICT_BODY)
    async def predict(
        request: Request,
        given: Credentials,
        top: Annotated[int | None, Query(ge=1, description="Add the likeliest classes.")] = None,
        probabilities: Annotated[bool, Query(description="Add probabilities.")] = False,
    ) -> Response:
        """Label an image, or several."""
        with service.metrics.request():
            require_token(given)
            how = RowFormat(top, True, probabilities, model.rule is not None, (), model.model_id)
            rows = [how.nested(each) for each in await service.predict(request)]
            return _json(rows[0] if len(rows) == 1 else rows)

    @app.get("/health", responses={200: {"model": schemas.Health}})
    def health(given: Credentials) -> Response:
        """The model, and whether the recent images are like those that it was trained on."""
        if not is_allowed(given):
            return _json({"status": "ok"})
        return _json(
            {
                "status": "ok",
                "version": __version__,
                "model_id": model.model_id,
                "precision": model.precision,
                "classes": model.classes,
                "image_size": model.preprocessing.size,
                **({"tile": x.tiling.size} if (x := model.metadata.pooling) else {}),
                "adapted": model.adapted,
                "recent": service.traffic.summary(),
            }
        )

    @app.get("/metrics", response_class=Response)
    def metrics(given: Credentials) -> Response:
        """Metrics for Prometheus."""
        require_token(given)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)  # Swagger UI would need the internet.
    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


def _json(document: Any) -> Response:
    """In ASCII, since a class that is named after a folder need not be valid text."""
    return Response(json.dumps(document, allow_nan=False), media_type="application/json")
