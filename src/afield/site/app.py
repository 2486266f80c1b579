"""The routes of a site's web app. Images are named by their digests, never by their paths."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from PIL import Image
from pydantic import BaseModel
from starlette.exceptions import HTTPException as RoutingError

from afield.data.images.preprocess import Preprocessing
from afield.data.images.raster import open_raster, stated_geometry
from afield.data.images.read import LARGEST, read_image
from afield.data.images.segments import Box
from afield.data.similarity.fingerprints import digests_of
from afield.errors import AfieldError
from afield.inference.prediction import TileBox
from afield.seeds import stream
from afield.site.access import AccessControl
from afield.site.exchange import labels_as_csv
from afield.site.handout import Handout
from afield.site.images import identify, locate
from afield.site.labels import Answer, record
from afield.site.site import Site
from afield.site.store import WAITING, Sample, Store
from afield.storage.site_folder import SiteStorageError
from afield.views.boxes import boxed_image
from afield.views.labelling import picture_file

Purpose = Literal["fit", "calibration", "test"]
_SIDES = {"thumbnail": 256, "view": 1280, "full": None}
_EXAMPLES = 12
_BOXED_SIDE, _REGION_SIDE = 1280, 2560
_STATIC = {
    "index.html": ("afield.site", "static", "text/html"),
    "app.css": ("afield.site", "static", "text/css"),
    "app.js": ("afield.site", "static", "text/javascript"),
    "labeller.css": ("afield.views", "templates", "text/css"),
    "labeller.js": ("afield.views", "templates", "text/javascript"),
}


class _More(BaseModel):
    client: str
    have: list[int]


class _Label(BaseModel):
    image: int
    status: Literal["labelled", "none of these", "skipped", "waiting"]
    label: str | None = None
    client: str = ""


class _Class(BaseModel):
    name: str


class _Threshold(_Class):
    threshold: float


class _Criteria(BaseModel):
    require: list[str]


class _Version(BaseModel):
    version: int


def create_app(site: Site, token: str | None = None, names: Iterable[str] = ()) -> FastAPI:
    """The ASGI application. `token` and `names` are those of `AccessControl`."""
    app, handout = FastAPI(openapi_url=None), Handout(site)
    app.add_middleware(AccessControl, token=token, names=list(names))
    for kind in (AfieldError, RoutingError, RequestValidationError):
        app.add_exception_handler(kind, _explain)

    @app.get("/")
    def index() -> Response:
        return static("index.html")

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in _STATIC:
            raise HTTPException(404, "There is no such file.")
        package, folder, media_type = _STATIC[name]
        return Response(files(package).joinpath(folder, name).read_bytes(), media_type=media_type)

    def find(digest: int) -> tuple[str, Preprocessing]:
        with site.store() as store:
            path = locate(store, site.path, _image(store, digest))
            intensity, channels = store.get("intensity"), store.get("channels")
        if path is None:
            raise HTTPException(404, "The image's file has been moved, changed or deleted.")
        return path, Preprocessing(_BOXED_SIDE, intensity, tuple(channels))

    @app.get("/images/{digest}/size")
    def image_size(digest: int) -> Response:
        """A slide's `full` picture is only an overview."""
        return _json(stated_geometry(find(digest)[0])[0])

    @app.get("/images/{digest}/region")
    def region(digest: int, left: int, top: int, right: int, bottom: int, side: int) -> Response:
        (path, how), box = find(digest), Box(left, top, right, bottom)
        with open_raster(path, intensity=how.intensity, channels=how.channels) as raster:
            width, height = raster.size
            if not (0 <= left < right <= width and 0 <= top < bottom <= height and side > 0):
                raise HTTPException(422, "That is no region of the image.")
            size = box.fitted(min(side, _REGION_SIDE, max(box.size)))
            if not raster.is_quick(box, size):
                raise HTTPException(422, "The file has no pyramid. Zoom in further for detail.")
            return _picture(raster.read(box, size), _REGION_SIDE)

    @app.get("/images/{digest}/boxes")
    def image_with_boxes(digest: int) -> Response:
        with site.store() as store:
            boxes = [TileBox(*each) for each in dict(store.get("boxes", ())).get(digest, ())]
        return _picture(boxed_image(*find(digest), boxes, _BOXED_SIDE), None)

    @app.get("/images/{digest}/{size}")
    def image(digest: int, size: Literal["thumbnail", "view", "full"]) -> Response:
        (path, how), side = find(digest), _SIDES[size]
        reading: dict[str, Any] = {"intensity": how.intensity, "channels": how.channels}
        return _picture(read_image(path, min_size=side or LARGEST, **reading), side)

    @app.get("/api/boxes")
    def boxed() -> Response:
        with site.store() as store:
            found = store.get("boxes", ())
        return _json(
            [{"image": image, "label": TileBox(*boxes[0]).label} for image, boxes in found]
        )

    @app.get("/api/status")
    def status() -> Response:
        return _json(site.status())

    @app.get("/api/examples")
    def examples() -> Response:
        with site.store() as store:
            drawn = stream("site examples").permutation(store.count())[:_EXAMPLES]
            return _json(digests_of(store.fingerprints(drawn)).tolist())

    @app.get("/api/samples/{purpose}")
    def answered(purpose: Purpose) -> Response:
        with site.store() as store:
            return _items(
                x for x in store.samples() if x.purpose == purpose and x.status != WAITING
            )

    @app.post("/api/samples/{purpose}")
    def more(purpose: Purpose, given: _More) -> Response:
        return _items(handout.take(given.client, purpose, given.have))

    @app.post("/api/labels")
    def label(given: _Label) -> Response:
        with site.store(write=True) as store:
            record(store, [Answer(_image(store, given.image), given.status, given.label)])
        handout.renew(given.client)
        return _json({})

    @app.post("/api/classes")
    def add_class(given: _Class) -> Response:
        return _json(site.add_class(given.name))

    @app.get("/api/estimate")
    def estimate() -> Response:
        found = site.estimate()
        return _json(found and found.to_json())

    @app.post("/api/update")
    def update() -> Response:
        return _json(site.update(use=True).to_json())

    @app.post("/api/thresholds")
    def thresholds(given: _Class) -> Response:
        return _json(site.thresholds(given.name))

    @app.post("/api/threshold")
    def threshold(given: _Threshold) -> Response:
        now = site.status()  # Each of several labels keeps the threshold that it was given.
        kept = now["rule"]["thresholds"] if now["multi_label"] and now["rule"] else {}
        return _json(site.calibrate(threshold=kept | {given.name: given.threshold}))

    @app.post("/api/current")
    def use(given: _Version) -> Response:
        site.use(given.version)
        return _json({})

    @app.post("/api/test")
    def test(given: _Criteria) -> Response:
        return _json(site.test(given.require, progress=False).to_json())

    @app.post("/download/{name}")
    def download(
        name: Literal["report.html", "model.onnx", "model.onnx.json", "labels.csv"],
    ) -> Response:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, name)
            if name == "report.html":
                site.test(out=folder, progress=False)
            elif name.startswith("model.onnx"):
                site.export(Path(folder, "model.onnx"))
            else:
                with site.store() as store:
                    text = labels_as_csv(store, site.path, None)
                file.write_bytes(text.encode("utf-8-sig", "backslashreplace"))
            headers = {"Content-Disposition": f"attachment; filename={name}"}
            return Response(file.read_bytes(), 200, headers, "application/octet-stream")

    return app


def _image(store: Store, digest: int) -> int:
    if not 0 <= digest < 2**63 or (image := identify(store, "", digest)) is None:
        raise HTTPException(404, "The site has no such image.")
    return image


def _picture(image: Image.Image, side: int | None) -> Response:
    content, media_type = picture_file(image, side)
    return Response(content, 200, {"Cache-Control": "private, max-age=3600"}, media_type)


def _items(samples: Iterable[Sample]) -> Response:
    """No prediction and no file name, which would sway the labels."""
    return _json([{"image": x.digest, "status": x.status, "label": x.label} for x in samples])


def _json(document: Any) -> Response:
    """In ASCII, since a class that is named after a folder need not be valid text."""
    return Response(json.dumps(document, default=asdict), media_type="application/json")


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RoutingError):
        return PlainTextResponse(error.detail, error.status_code)
    if isinstance(error, RequestValidationError):
        return PlainTextResponse("The request is not valid. Reload the page.", 422)
    message = str(error).encode("utf-8", "backslashreplace")
    return PlainTextResponse(message, 503 if isinstance(error, SiteStorageError) else 400)
