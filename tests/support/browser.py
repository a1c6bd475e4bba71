"""Chromium from the PATH, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-gpu"]


#: A laptop's window and a phone's, in CSS pixels.
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 750}


@contextlib.contextmanager
def browser_page(**options):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)
        try:
            yield browser.new_page(**options)
        finally:
            browser.close()
