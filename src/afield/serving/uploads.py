"""From a request's body to pixels. Only bytes are read, never a path or a URL."""

import asyncio
import io
from typing import Any, NamedTuple

import numpy as np
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from afield.data.images.decode import TooManyPixelsError, stated_extent
from afield.data.images.preprocess import Preprocessing, resize
from afield.data.images.read import UnreadableImageError, load_image, unreadable_as_error
from afield.data.images.tiles import Tiling, count_tiles
from afield.inference.predictor import Input
from afield.inference.tiled import TiledImage
from afield.serving.settings import Limits

_HOW = "Send an image's bytes as the multipart field 'file': curl -F file=@photo.jpg"


class Upload(NamedTuple):
    """`name` is what the client calls the file. It is only ever sent back."""

    name: str | None
    content: bytes


class _FormParser(MultiPartParser):
    """Starlette's parser drops an unfinished last file in silence, and spools files to disk."""

    spool_max_size = max_file_size = 0  # No limit. The second is its name in older releases.
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


def require_small(size: int, limits: Limits) -> None:
    if size > limits.max_megabytes * 1e6:
        raise HTTPException(
            413, f"The request is over the limit of {limits.max_megabytes:g} MB (--max-megabytes)."
        )


async def receive_uploads(request: Request, limits: Limits) -> list[Upload]:
    """The files in the multipart field `file`, or any other body as one image."""
    received = 0

    async def counted() -> Message:  # A chunked body states no length.
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        require_small(received, limits)
        return message

    try:
        async with asyncio.timeout(limits.upload_seconds):
            return await _read(Request(request.scope, counted), limits)
    except TimeoutError:
        cause = f"The request did not arrive within {limits.upload_seconds:g} seconds."
        raise HTTPException(408, cause, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut short.") from None
    except (ValueError, MultiPartException) as error:
        raise HTTPException(400, f"The multipart body is malformed. {_HOW}") from error


async def _read(request: Request, limits: Limits) -> list[Upload]:
    kind = request.headers.get("content-type", "").lower()
    if kind.startswith(("application/json", "text/")):
        raise HTTPException(415, f"The server opens no path or URL, and reads no text. {_HOW}")
    if not kind.startswith("multipart/form-data"):
        if not (content := await request.body()):
            raise HTTPException(400, f"The request is empty. {_HOW}")
        return [Upload(None, content)]
    parser = _FormParser(request.headers, request.stream())
    form = await parser.parse()
    try:
        return await _files_of(form.getlist("file"), parser.is_complete, limits)
    finally:
        await form.close()


async def _files_of(parts: list[Any], is_complete: bool, limits: Limits) -> list[Upload]:
    files = [each for each in parts if isinstance(each, UploadFile)]
    if not is_complete:
        raise HTTPException(400, "The multipart body ends before its closing boundary.")
    if len(files) < len(parts):
        raise HTTPException(400, f"'file' is text, and no path or URL is opened. {_HOW}")
    if not files:
        raise HTTPException(400, f"The request has no file. {_HOW}")
    if len(files) > limits.max_files:
        raise HTTPException(413, f"The request is over the limit of {limits.max_files} files.")
    return [Upload(each.filename, await each.read()) for each in files]


def decode(
    upload: Upload, how: Preprocessing, limits: Limits, tiling: Tiling | None = None
) -> Input:
    """As `predict` decodes a file, but a truncated one is refused: the client can send it again.

    With a `tiling`, it is decoded only as it is scored, so that waiting images hold no pixels.
    """
    name = f"{upload.name or 'the image':.200}"
    try:
        with unreadable_as_error(name):
            extent = stated_extent(io.BytesIO(upload.content), how.channels)
        if extent.equivalent_pixels > limits.max_megapixels * 1e6:
            raise HTTPException(
                413,
                f"The {extent.width} x {extent.height} pixels of {name} are over the limit of "
                f"{limits.max_megapixels:g} million, at 4 bytes each (--max-megapixels).",
            )
        if tiling is not None:
            if (count := count_tiles(upload.content, tiling, name)) > limits.max_tiles:
                raise HTTPException(
                    413,
                    f"The {count:,} tiles of {name} are over the limit of {limits.max_tiles:,} "
                    "(--max-tiles).",
                )
            return TiledImage(upload.content, tiling, how, name, whole_only=True)
        image, truncated = load_image(
            upload.content, name, how.intensity, how.decode_size, how.channels
        )
    except UnreadableImageError as error:
        too_large = isinstance(error.__cause__, TooManyPixelsError)
        raise HTTPException(413 if too_large else 400, str(error)) from error
    if truncated:
        raise HTTPException(400, f"Cannot read {name}: the file is truncated. Send it again.")
    return np.asarray(resize(image, how.size))
