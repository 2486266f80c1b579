"""Images, trees and servers that the data tests make for themselves."""

import io
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image

from afield.data.checks.screening import Screener
from afield.data.open import open_data
from afield.data.settings import DataSettings
from afield.data.splits.split import split_data


def noise(seed, size=16):
    """Pixels that differ for every seed, which may be any value."""
    generator = np.random.default_rng(zlib.crc32(repr(seed).encode()))
    return generator.integers(0, 256, (size, size, 3), dtype=np.uint8)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer, format, **options)
    return buffer.getvalue()


def dicom(values, syntax=None, **elements):
    """A DICOM file of 12-bit grey frames, or of 8-bit colour."""
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    kind = ("RGB", 8) if values.dtype == np.uint8 else ("MONOCHROME2", 12)
    dataset.set_pixel_data(values, *kind)
    dataset.update(elements)
    if syntax:
        dataset.compress(getattr(pydicom.uid, syntax))
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def make_tree(root, paths):
    """Write a different image at each of `paths`."""
    for path in paths:
        write(root / path, encoded(noise(path)))
    return root


def grid(domains, classes, count):
    return [f"{d}/{c}/{i:02d}.png" for d in domains for c in classes for i in range(count)]


def catalogue_of(data, **settings):
    return open_data(data, DataSettings(**settings))


def counts_of(catalogue):
    return {
        domain: {name: n for name, n in zip(catalogue.classes, row, strict=True) if n}
        for domain, row in zip(catalogue.domains, catalogue.counts().tolist(), strict=True)
    }


def rows_of(catalogue):
    """By path: the class, the domain and the part."""
    return {
        catalogue.key(i): (catalogue.classes[label], catalogue.domain(i), catalogue.parts[i])
        for i, label in enumerate(catalogue.label_ids)
    }


def kinds_of(found):
    return sorted({problem.kind for problem in found.problems})


def screened(data, **options):
    settings = DataSettings(**options)
    catalogue = open_data(data, settings)
    return Screener(catalogue).screen(settings, catalogue.domains)


def split_of(data, holdout=(), seed=0, **options):
    """A split as part -> domain -> the images' keys."""
    screening = screened(data, **options)
    catalogue = screening.catalogue
    sources = [domain for domain in catalogue.domains if domain not in holdout]
    split = split_data(screening, sources, holdout, DataSettings(**options), seed)
    return {
        part: {domain: [catalogue.key(i) for i in indices] for domain, indices in domains.items()}
        for part, domains in vars(split).items()
        if part != "groups"
    }


def leftovers(folder):
    return sorted(p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file())


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` with ranges. `server.faults` spoils the next answers, one each."""

    def do_GET(self):
        path, wanted = self.path.partition("?")[0], self.headers.get("Range")
        self.server.requests.append((path, wanted))
        fault = self.server.faults.pop(0) if self.server.faults else None
        content = self.server.files.get(path)
        start = int(wanted[6:-1]) if wanted and fault != "no ranges" else 0
        if isinstance(fault, int) or content is None or start >= len(content):
            self.send_error(fault if isinstance(fault, int) else 404 if content is None else 416)
            return
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        body = content[start:]
        self.send_header("Content-Length", str(2**50 if fault == "huge" else len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass


@contextmanager
def local_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.faults, server.requests = {}, [], []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
