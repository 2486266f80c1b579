"""Detecting an image's format from its first bytes."""

import re

HEADER_BYTES = 132

DICOM_SUFFIXES = frozenset({"dcm", "dicom", "ima"})
# Files with these endings are meant to be images, so one that is not gets reported.
IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "heic", "heif", "hif"}
    | {"tif", "tiff", "svs", "bmp", "gif", "ppm", "pgm", "pbm", "pnm", "jp2", "j2k"}
    | DICOM_SUFFIXES
)
# Camera raw files and some slide scans start like a TIFF, but their first page is not the picture.
LOOKALIKE_SUFFIXES = frozenset({"arw", "cr2", "dng", "nef", "nrw", "pef", "srw", "ndpi"})

# The names are Pillow's, except HEIF and DICOM.
_SIGNATURES = {
    # Its preamble may imitate a TIFF. Old files have none, and start with their first element.
    "DICOM": rb".{128}DICM|\x02\0\0\0UL|\x08\0[\0\x05\x08\x16]\0(?:UL|CS|UI|.\0\0\0)",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\x00|MM\x00[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\x00\x00\x00",
    "AVIF": rb"....ftyp(?:....){0,13}?avi[fs]",
    "HEIF": rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)",
    "PPM": rb"P[1-6]\s+(?:#|\d+\s+\d)",
    "JPEG2000": rb"\x00\x00\x00\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
}
_PATTERN = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), mark) for name, mark in _SIGNATURES.items()),
    re.DOTALL,
)


def has_image_suffix(name: str) -> bool:
    """Whether a file's name says that it is an image."""
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def sniff_format(header: bytes) -> str | None:
    """The format of a file that starts with `header`, or None if afield reads no such image."""
    match = _PATTERN.match(header[:HEADER_BYTES])
    return match.lastgroup if match else None


def looks_like_html(header: bytes) -> bool:
    """Whether these are the first bytes of a web page, as a failed download leaves them."""
    text = header.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    return text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--", b"<meta"))


def why_no_image(header: bytes) -> str:
    """The reason, for an error message, why a file is not a supported image."""
    if not header:
        return "the file is empty"
    if looks_like_html(header):
        return "it is a web page saved under an image's name"
    if header.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; `git lfs pull` fetches the image"
    return "it is no JPEG, PNG, WebP, AVIF, HEIF, TIFF, BMP, GIF, PNM, JPEG 2000 or DICOM image"
