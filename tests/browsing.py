"""Chromium for the tests of pages."""

import shutil

import pytest

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 720}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


def wait_until_seen(page):
    """Wait until the labelling view takes an answer."""
    page.wait_for_selector("#skip[aria-disabled=false]")


def press(page, *keys):
    for key in keys:
        wait_until_seen(page)
        page.keyboard.press(key)
