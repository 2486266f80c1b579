"""Formats that afield does not read, so that a message can name them."""

from collections.abc import Iterable

_EXPORT_SLICES = "Save the slices to classify as PNG, TIFF or DICOM."
_CONVERT = "Save the images as PNG, JPEG or TIFF."
_EXPORT_LABELS = "Save any images as files, and any labels as CSV."
_FORMATS = {
    "nii nii.gz": ("NIfTI volumes", _EXPORT_SLICES),
    "mha mhd": ("MetaImage volumes", _EXPORT_SLICES),
    "nrrd nhdr": ("NRRD volumes", _EXPORT_SLICES),
    "mgz mgh mnc": ("MGH or MINC volumes", _EXPORT_SLICES),
    "ndpi mrxs scn vsi isyntax": ("these whole-slide scans", "Convert them to pyramidal TIFF."),
    "czi nd2 lif oib ims": ("microscopes' own formats (CZI, ND2, LIF)", "Export them as TIFF."),
    "arw cr2 cr3 dng nef nrw orf pef raf rw2 srw": ("camera raw files", _CONVERT),
    "mp4 avi mov mkv webm wmv mpg": ("videos", "Save their frames, as in clip3_frame_0001.jpg."),
    "fits fit fts": ("FITS files", _CONVERT),
    "exr": ("OpenEXR files", _CONVERT),
    "jxl": ("JPEG XL files", _CONVERT),
    "psd": ("Photoshop files", _CONVERT),
    "svg": ("SVG drawings", _CONVERT),
    "pdf": ("PDF files", _CONVERT),
    "npy": ("NumPy's .npy files", "Save the images and labels in one .npz file."),
    "h5 hdf5 hdf nc": ("HDF5 or NetCDF files", _EXPORT_LABELS),
    "mat": ("MATLAB files", _EXPORT_LABELS),
    "pkl pickle pt pth": ("pickles, which can run code", _EXPORT_LABELS),
    "tfrecord tfrecords tfrec": ("TFRecord files", _EXPORT_LABELS),
    "mdb lmdb db sqlite sqlite3": ("database files", _EXPORT_LABELS),
    "arrow feather": ("Arrow files", "Save the table as Parquet, or load it in Python."),
    "xls": ("old Excel workbooks (xls)", "Save it as xlsx or CSV."),
    "ods numbers": ("OpenDocument or Numbers spreadsheets", "Save it as xlsx or CSV."),
    "7z rar zst": ("7z, RAR or Zstandard archives", "Unpack it first."),
}
_BY_SUFFIX = {suffix: each for suffixes, each in _FORMATS.items() for suffix in suffixes.split()}


def refusal(name: str) -> str:
    """Sentences that name a file's format and say what to do, or "" if it is none of these."""
    _, *suffixes = name.lower().rsplit(".", 2)
    known = _BY_SUFFIX.get(".".join(suffixes)) or _BY_SUFFIX.get("".join(suffixes[-1:]))
    return f"afield does not read {known[0]}. {known[1]}" if known else ""


def commonest_refusal(paths: Iterable[str]) -> str:
    """The same for the commonest such format among these files, with an example."""
    found: dict[str, list[str]] = {}
    for path in paths:
        if cause := refusal(path):
            found.setdefault(cause, []).append(path)
    if not found:
        return ""
    cause = max(found, key=lambda each: len(found[each]))
    more = f" and {len(found[cause]) - 1:,} more" if len(found[cause]) > 1 else ""
    return f"It holds {found[cause][0]}{more}, but {cause}"
