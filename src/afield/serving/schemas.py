"""The shapes of requests and responses, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from afield.config.sizes import ImageSize


class ClassConfidence(BaseModel):
    label: str
    confidence: float


class TileBox(BaseModel):
    """A deciding tile, in the upright image's own pixels."""

    left: int
    top: int
    right: int
    bottom: int
    label: str
    confidence: float


class Prediction(BaseModel):
    """A row of `afield predict --json --novelty`."""

    path: str | None = Field(description="The file's name, as it was sent.")
    label: str
    confidence: float
    labels: list[str] | None = Field(None, description="Present if the model is multi-label.")
    unknown: bool | None = Field(None, description="Present after `calibrate --unknown`.")
    review: bool | None = Field(None, description="Present if the model has a decision rule.")
    top: list[ClassConfidence] | None = None
    novelty: float | None = Field(description="5% of source images are above 1.")
    boxes: list[TileBox] | None = Field(None, description="Present if the model is tiled.")
    probabilities: dict[str, float] | None = None
    model_id: str


class Recent(BaseModel):
    """The test of `afield assess` on the last 256 distinct images."""

    images: int
    labels: dict[str, int]
    verdict: Literal["familiar", "shifted"] | None = Field(description="Null below 10 images.")
    novel: float | None = Field(None, description="The fraction with a novelty above 1.")


class Health(BaseModel):
    """Without the token, if there is one, it holds only `status`."""

    status: Literal["ok"]
    version: str | None = None
    model_id: str | None = None
    precision: Literal["float32", "int8"] | None = None
    classes: list[str] | None = None
    image_size: ImageSize | None = None
    tile: int | None = Field(None, description="The side of a tiled model's tiles.")
    adapted: bool | None = None
    recent: Recent | None = None


class Error(BaseModel):
    detail: str


_BYTES = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "required": ["file"], "properties": {"file": _BYTES}}
PREDICT_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {"schema": _FORM},
            "application/octet-stream": {"schema": _BYTES},
        },
    }
}
PREDICT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "model": Prediction | list[Prediction],
        "description": "A list for several files.",
    },
    **{
        status: {"model": Error, "description": cause}
        for status, cause in {
            400: "No image, or a broken one.",
            401: "The bearer token is missing or wrong.",
            408: "The body came too slowly.",
            413: "Too many bytes, pixels, tiles or files.",
            415: "Text or JSON in place of an image.",
            503: "The queue is full. Try again.",
        }.items()
    },
}
