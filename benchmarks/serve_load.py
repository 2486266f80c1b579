"""A load test of `afield serve` on loopback, with bad requests mixed in (Linux).

python benchmarks/serve_load.py MODEL IMAGES [ROUNDS]

It starts its own server. Each round sends every image once from 16 connections, with a bad request
after every fourth, and then runs `predict` on the same images here. Throughput is images for each
second of CPU time, which leaves out the client's own work on a small machine.
"""

import http.client
import io
import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

from PIL import Image

import afield
from afield.data.readers.unlabelled import list_images

CONNECTIONS = 16


def post(port, content, stated_length=None):
    head = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    body = head + content + b"\r\n--cut--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=cut"}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request(
            "POST", "/predict", body, headers | {"Content-Length": stated_length or len(body)}
        )
        response = connection.getresponse()
        return response.status, json.load(response)


def bad_requests(image):
    """Each with the status that it should get."""
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    return [
        (400, (bytes(200_000),)),
        (400, (image[: len(image) // 2],)),
        (413, (huge.getvalue(),)),
        (413, (b"", 10**9)),
        (400, (b"",)),
    ]


def usage(pid):
    """CPU seconds, and resident megabytes."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks, pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return ticks / os.sysconf("SC_CLK_TCK"), pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def load_test(server, port, model, paths, rounds):
    images = [each.read_bytes() for each in paths]
    bad, requests = itertools.cycle(bad_requests(images[0])), []
    for number, image in enumerate(images):
        requests += [(200, (image,))] + ([next(bad)] if number % 4 == 3 else [])
    statuses, wrong, shares, memory = Counter(), 0, [], []
    for _ in range(rounds):
        before, _ = usage(server.pid)
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            answers = list(pool.map(lambda request: post(port, *request[1]), requests))
        after, resident = usage(server.pid)
        began = time.process_time()
        expected = iter(model.predict(paths))
        shares.append((time.process_time() - began) / (after - before))
        memory.append(round(resident))
        for (due, _), (status, answer) in zip(requests, answers, strict=True):
            statuses[status] += 1
            own = next(expected) if due == 200 else None
            wrong += status != due or bool(own and not is_same(answer, own))
    print(f"Answers by status: {dict(statuses)}; {wrong} wrong. Resident MB by round: {memory}.")
    print(
        f"Throughput: {median(shares):.0%} of predict's ({min(shares):.0%} to {max(shares):.0%})."
    )


def is_same(answer, own):
    return answer["label"] == own.label and abs(answer["confidence"] - own.confidence) < 1e-4


def main(model, images, rounds=8):
    command = [sys.executable, "-m", "afield", "serve", model, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)\.", server.stderr.readline())[1])
            load_test(
                server,
                port,
                afield.load(model),
                [x.image for x in list_images(images)],
                int(rounds),
            )
        finally:
            server.terminate()
        print(f"The server's exit status: {server.wait()}. It logged: {server.stderr.read()!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
