"""DICOM images, shown as a viewer shows them: rescaled, windowed, and with bone white."""

from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from afield.data.images.intensity import Levels, Scaler, Window, to_8_bits
from afield.errors import import_extra, missing_extra

_COLOURS = ("Red", "Green", "Blue")


def read_dataset(file: BinaryIO, **options: Any) -> Any:
    """A `pydicom.Dataset`. `options` are those of `pydicom.dcmread`."""
    pydicom = import_extra("pydicom", "DICOM", "dicom")
    file.seek(0)
    return pydicom.dcmread(file, force=True, **options)


def dicom_extent(file: BinaryIO) -> tuple[int, int, int]:
    """The width, height and bytes of a frame, as the header states them."""
    tags = ["Rows", "Columns", "SamplesPerPixel", "BitsAllocated"]
    header = read_dataset(file, stop_before_pixels=True, specific_tags=tags)
    height, width, samples, bits = (header.get(tag) or 0 for tag in tags)
    if not height or not width:
        raise ValueError("it is a DICOM file without a picture, such as a report")
    return width, height, width * height * samples * bits // 8


def decode_dicom(file: BinaryIO, scaler: Scaler) -> Image.Image:
    """The first frame in 8 bits."""
    dataset = read_dataset(file)
    pixels = _first_frame(dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return Image.fromarray(_to_colour(pixels, dataset))
    if pixels.ndim == 3:
        return Image.fromarray(to_8_bits(pixels, 0, 2**dataset.BitsStored - 1))
    padding = _padding(pixels, dataset)
    grey = _to_grey(pixels, dataset, scaler, padding)
    if padding is not None:
        grey[padding] = 0
    return Image.fromarray(grey)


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


def _padding(stored: np.ndarray, dataset: Any) -> np.ndarray | None:
    """Where the stored values only fill the rectangle (PS3.3, C.7.5.1.1.2)."""
    prefix = {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    stated = [dataset.get(f"{prefix}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if stated[0] is None:
        return None
    # The cast undoes a signed value that was written as unsigned.
    ends = np.array([each for each in stated if each is not None])
    ends = ends.astype(np.int16) if stored.dtype.kind == "i" else ends
    return (stored >= ends.min()) & (stored <= ends.max())


def _to_colour(stored: np.ndarray, dataset: Any) -> np.ndarray:
    descriptor = dataset.RedPaletteColorLookupTableDescriptor
    if "RedPaletteColorLookupTableData" in dataset:
        data = [dataset[f"{colour}PaletteColorLookupTableData"].value for colour in _COLOURS]
        table = np.stack([_table(descriptor, each, dataset) for each in data], axis=1)
    else:  # It is stored in segments.
        from pydicom.pixels import apply_color_lut

        table = apply_color_lut(np.arange(descriptor[0] or 2**16) + descriptor[1], dataset)[:, :3]
    # Writers put 8-bit entries in either byte of a word, whatever the descriptor says.
    return _look_up(to_8_bits(table, 0, 255 if table.max() < 256 else 65535), stored, descriptor)


def _to_grey(
    stored: np.ndarray, dataset: Any, scaler: Scaler, padding: np.ndarray | None
) -> np.ndarray:
    # A MONOCHROME1 file states INVERSE too, and means the one inversion.
    is_inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1"
        or dataset.get("PresentationLUTShape") == "INVERSE"
    )
    full: Window = (0.0, 1.0)
    if stored.dtype.kind != "f":
        lowest = -(2 ** (dataset.BitsStored - 1)) if stored.dtype.kind == "i" else 0
        full = (lowest, lowest + 2**dataset.BitsStored - 1)
    values = _rescaled(stored, dataset)
    # Levels are compared between files after inversion, so that bone is high in all of them.
    mirror = float(_rescaled(np.array(full), dataset).sum()) if is_inverted else 0
    if scaler.ranges:
        centre = _first(_holder(dataset, "FrameVOILUTSequence"), "WindowCenter")
        values = mirror - values if is_inverted else values
        if centre is not None and not is_inverted:
            # What lies outside a window like the training images' is meant to be cut off.
            for each in scaler.ranges:
                if each.low <= centre <= each.high:
                    values = values.clip(each.low, each.high)
        has_unit = stored.dtype.kind == "f" or dataset.get("Modality") in ("CT", "PT")
        return scaler(values, padding, calibrated=has_unit)
    if scaler.rule == "full":
        grey = scaler(stored, full=full)
    elif scaler.rule != "auto":
        grey = scaler(values, padding)
    elif (grey := _as_the_file_says(values, dataset, scaler)) is None:
        if stored.dtype == np.uint8:  # It is left as it is, unless it is nearly black or flat.
            grey = scaler(stored, padding, full=(0, 255))
        else:
            scaler.rule = "stretch"
            grey = scaler(values, padding)
    if is_inverted and scaler.levels:
        low, high = mirror - scaler.levels.high, mirror - scaler.levels.low
        scaler.levels = Levels(low, high, high)
    if dataset.get("PresentationLUTSequence"):
        descriptor, table = _table_of(dataset.PresentationLUTSequence[0], dataset)
        shades = table[np.rint(np.linspace(0, len(table) - 1, 256)).astype(int)]
        return to_8_bits(shades, 0, _white_of(descriptor, table))[grey]
    return 255 - grey if is_inverted else grey


def _rescaled(stored: np.ndarray, dataset: Any) -> np.ndarray:
    """In the modality's unit, such as Hounsfield's. An empty element counts as absent."""
    holder = _holder(dataset, "PixelValueTransformationSequence")
    if holder.get("ModalityLUTSequence"):
        descriptor, table = _table_of(holder.ModalityLUTSequence[0], dataset)
        return _look_up(table, stored, descriptor).astype(np.float64)
    slope, intercept = _first(holder, "RescaleSlope"), _first(holder, "RescaleIntercept")
    return stored.astype(np.float64) * (slope or 1) + (intercept or 0)


def _as_the_file_says(values: np.ndarray, dataset: Any, scaler: Scaler) -> Any:
    """Through the file's first lookup table or window (PS3.3, C.11.2.1). None if it has neither."""
    view = _holder(dataset, "FrameVOILUTSequence")
    if view.get("VOILUTSequence"):
        descriptor, table = _table_of(view.VOILUTSequence[0], dataset)
        return _look_up(to_8_bits(table, 0, _white_of(descriptor, table)), values, descriptor)
    centre, width = _first(view, "WindowCenter"), _first(view, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return None
    # A window that is fitted to each image removes its level, as stretching does.
    scaler.levels = Levels(centre - width / 2, centre + width / 2, centre + width / 2)
    function = view.get("VOILUTFunction")
    if function == "SIGMOID":
        return to_8_bits(np.tanh(2 * (values - centre) / width), -1, 1)
    if function != "LINEAR_EXACT" and width > 1:
        centre, width = centre - 0.5, width - 1
    return to_8_bits(values, centre - width / 2, centre + width / 2)


def _holder(dataset: Any, sequence: str) -> Any:
    """Where rescaling or the window is stated: an enhanced file has them in functional groups."""
    for name in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(name) and (items := dataset[name][0].get(sequence)):
            return items[0]
    return dataset


def _first(holder: Any, name: str) -> float | None:
    value = np.ravel(holder.get(name))[0]
    return None if value is None or not str(value).strip() else float(value)


def _table_of(item: Any, dataset: Any) -> tuple[Any, np.ndarray]:
    return item.LUTDescriptor, _table(item.LUTDescriptor, item.LUTData, dataset)


def _table(descriptor: Any, data: Any, dataset: Any) -> np.ndarray:
    """A lookup table's entries. pydicom's own lookup wraps round where they have 8 bits."""
    count = descriptor[0] % 2**16 or 2**16
    if not isinstance(data, bytes):
        data = np.array(data, "<u2").tobytes()
    elif not dataset.file_meta.TransferSyntaxUID.is_little_endian:
        data = np.frombuffer(data, ">u2").astype("<u2").tobytes()
    is_packed = descriptor[2] <= 8 and len(data) < 2 * count
    return np.frombuffer(data, "u1" if is_packed else "<u2")[:count]


def _white_of(descriptor: Any, table: np.ndarray) -> int:
    return 2 ** max(descriptor[2], int(table.max()).bit_length()) - 1


def _look_up(table: np.ndarray, values: np.ndarray, descriptor: Any) -> np.ndarray:
    first = descriptor[1]
    if first >= 2**15 and values.min() < 0:  # A signed value that was written as unsigned.
        first -= 2**16
    return table[(np.rint(values).astype(np.int64) - first).clip(0, len(table) - 1)]
