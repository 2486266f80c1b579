"""DICOM images, shown as a viewer shows them: rescaled, windowed, and with bone white."""

from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from afield.data.images.intensity import parse_intensity, to_8_bits
from afield.errors import missing_extra


def read_dataset(file: BinaryIO, **options: Any) -> Any:
    """A `pydicom.Dataset`. `options` are those of `pydicom.dcmread`."""
    try:
        import pydicom
    except ImportError:
        raise missing_extra("DICOM", "pydicom", "dicom") from None
    file.seek(0)
    return pydicom.dcmread(file, force=True, **options)


def dicom_size(file: BinaryIO) -> tuple[int, int]:
    """Width and height as the header states them."""
    header = read_dataset(file, stop_before_pixels=True, specific_tags=["Rows", "Columns"])
    if not header.get("Rows") or not header.get("Columns"):
        raise ValueError("it is a DICOM file without a picture, such as a report")
    return header.Columns, header.Rows


def decode_dicom(file: BinaryIO, intensity: str) -> Image.Image:
    """The first frame in 8 bits."""
    dataset = read_dataset(file)
    pixels = _first_frame(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        from pydicom.pixels import apply_color_lut

        pixels = apply_color_lut(pixels, dataset)[..., :3]
        return Image.fromarray(to_8_bits(pixels, f"0:{np.iinfo(pixels.dtype).max}"))
    if pixels.ndim == 3:
        return Image.fromarray(to_8_bits(pixels, f"0:{2**dataset.BitsStored - 1}"))
    grey = _to_grey(pixels, dataset, intensity)
    return Image.fromarray(
        255 - grey if dataset.PhotometricInterpretation == "MONOCHROME1" else grey
    )


def _first_frame(dataset: Any) -> np.ndarray:
    from pydicom import uid
    from pydicom.pixels import get_decoder, pixel_array

    if "TransferSyntaxUID" not in dataset.file_meta:  # A file from before 1993's file format.
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    syntax = dataset.file_meta.TransferSyntaxUID
    if not get_decoder(syntax).is_available:
        raise missing_extra(syntax.name, "pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg", "dicom")
    try:
        return pixel_array(dataset, index=0)
    except RuntimeError as error:  # The cause is on its last line.
        cause = str(error).strip().splitlines()[-1].strip()
        raise ValueError(f"its {syntax.name} data cannot be decoded ({cause})") from error


def _to_grey(stored: np.ndarray, dataset: Any, intensity: str) -> np.ndarray:
    from pydicom.pixels import apply_modality_lut, apply_voi

    rule = parse_intensity(intensity)
    if rule == "full" and stored.dtype.kind != "f":
        low = -(2 ** (dataset.BitsStored - 1)) if stored.dtype.kind == "i" else 0
        return to_8_bits(stored, f"{low}:{low + 2**dataset.BitsStored - 1}")
    values = apply_modality_lut(stored, _holder(dataset, "PixelValueTransformationSequence"))
    if rule != "auto":
        return to_8_bits(values, intensity)
    view = _holder(dataset, "FrameVOILUTSequence")
    if view.get("VOILUTSequence"):
        white = 2 ** view.VOILUTSequence[0].LUTDescriptor[2] - 1
        return to_8_bits(apply_voi(np.rint(values).astype(np.int32), view), f"0:{white}")
    if view.get("WindowCenter") is not None and view.get("WindowWidth") is not None:
        centre, width = (float(np.ravel(view[k].value)[0]) for k in ("WindowCenter", "WindowWidth"))
        if width > 0:
            return _windowed(values, centre, width, view.get("VOILUTFunction"))
    return stored if stored.dtype == np.uint8 else to_8_bits(values, "stretch")


def _holder(dataset: Any, sequence: str) -> Any:
    """Where rescaling or the window is stated: an enhanced file has them in functional groups."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(name) and (items := dataset[name][0].get(sequence)):
            return items[0]
    return dataset


def _windowed(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """The three window functions of DICOM PS3.3, C.11.2.1."""
    if function == "SIGMOID":
        return to_8_bits(np.tanh(2 * (values - centre) / width), "-1:1")
    if function != "LINEAR_EXACT" and width > 1:
        centre, width = centre - 0.5, width - 1
    return to_8_bits(values, f"{centre - width / 2}:{centre + width / 2}")
