"""A site's speed: its steps at 100,000 images, and how soon the app shows the next image.

    python benchmarks/site_speed.py RUN IMAGES [--images 100000]

The large site has IMAGES, and made-up ones whose features are theirs plus noise.
"""

import argparse
import os
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import afield
from afield.serving.connections import http_server
from afield.site.app import create_app
from afield.site.images import file_digest
from afield.site.intake import Intake

# From the key to the frame after the one that has the next image.
WATCH = """() => {
  window.delays = [];
  let pressed;
  addEventListener("keydown", event => { pressed = event.timeStamp; }, true);
  new MutationObserver(() => {
    const since = pressed;
    if (!since || !document.getElementById("picture")) return;
    pressed = null;
    requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - since)));
  }).observe(document.querySelector(".stage"), { childList: true });
}"""


def timed(title, work):
    began, computed = time.perf_counter(), time.process_time()
    result = work()
    print(
        f"{title}: {time.perf_counter() - began:.2f} s ({time.process_time() - computed:.2f} CPU)"
    )
    return result


def enlarge(site, model, count, folder):
    """Returns each made-up file's class."""
    rng = np.random.default_rng(0)
    with site.store() as store:
        real = store.features()
    features = real[rng.integers(len(real), size=count)]
    features += real.std(axis=0) * rng.standard_normal(features.shape, np.float32) / 2
    fingerprints, files = rng.integers(256, size=(count, 32), dtype=np.uint8), []
    folder.mkdir()
    for row in range(count):
        (file := folder / str(row)).write_text(str(row))
        files.append((str(file), file_digest(file), f"patient {row // 5}"))
        fingerprints[row, :6] = list(files[-1][1].to_bytes(6))
    new = Intake(files, fingerprints, features, np.zeros(count, bool))
    with site.store(write=True) as store:
        links, everything = new.links(store), np.concatenate([real, features])
        arranged = timed("Grouping", lambda: new.arrange(links, model, everything))
        timed("Storing", lambda: new.insert(store, site.path, *arranged))
    noisy = model.head(features) + rng.gumbel(size=(count, len(model.classes)))
    return {x[0]: model.classes[y] for x, y in zip(files, noisy.argmax(axis=1), strict=True)}


def time_steps(path, truth):
    site, first = afield.Site(path), next(iter(truth.values()))
    for count in (30, 270, 700):
        paths = timed(f"query({count})", lambda count=count: site.query(count))
        labels = {path: truth.get(path, first) for path in paths}
        timed("label, one image", lambda labels=labels: site.label(dict([labels.popitem()])))
        site.label(labels)
        if count == 30:
            timed("First update, which loads the model and the features", site.update)
        timed(f"update with {len(site.labels())} labels", site.update)
    timed("query(200, 'test')", lambda: site.query(200, "test"))
    timed("status", site.status)


def time_app(site, presses=40):
    from playwright.sync_api import sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as listener, sync_playwright() as playwright:
        server, port = http_server(create_app(site)), listener.getsockname()[1]
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(f"http://127.0.0.1:{port}/#label")
        page.wait_for_selector("#skip[aria-disabled=false]")
        page.evaluate(WATCH)
        for number in range(presses):
            page.wait_for_timeout(700)
            page.wait_for_selector("#skip[aria-disabled=false]")
            page.keyboard.press(page.locator("#classes kbd").nth(number % 2).inner_text())
        page.wait_for_selector("#skip[aria-disabled=false]")
        delays = page.evaluate("delays")
        browser.close()
        server.should_exit = True
        thread.join()
    median, high, most = np.percentile(delays, [50, 95, 100])
    print(
        f"Next image, {len(delays)} times: median {median:.0f} ms, 95% {high:.0f}, most {most:.0f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folder", metavar="IMAGES")
    parser.add_argument("--images", type=int, default=100_000)
    given = parser.parse_args()
    model = afield.load(given.run)
    with tempfile.TemporaryDirectory() as work:
        site = afield.Site.create(model, given.folder, Path(work, "site"))
        small = shutil.copytree(site.path, Path(work, "small"))
        time_app(afield.Site(small))
        if (more := given.images - site.status()["images"]) > 0:
            time_steps(site.path, enlarge(site, model, more, Path(work, "made-up")))
        size = (site.path / "site.sqlite").stat().st_size / 1e6
        print(f"site.sqlite: {size:.0f} MB. Load average: {os.getloadavg()[0]:.1f}")
