import os
import shutil

import pytest

BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium")


@pytest.fixture
def page():
    """Yield a headless Chromium page, and fail on a remote request or a server error."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not BROWSER:
        pytest.skip("needs chromium on PATH, or its path in $CHROMIUM")
    playwright.expect.set_options(timeout=30_000)
    faults = []

    def block_remote_request(route):
        if route.request.url.startswith(("http://127.0.0.1:", "file://")):
            return route.continue_()
        faults.append(route.request.url)
        return route.abort()

    with playwright.sync_playwright() as driver:
        opened = driver.chromium.launch(executable_path=BROWSER).new_page()
        opened.route("**/*", block_remote_request)
        opened.on("response", lambda response: response.status >= 500 and faults.append(response.url))
        yield opened
    assert faults == []
