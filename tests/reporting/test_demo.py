import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

from clipmini.data.readers.shapes import COLORS, draw_shape

pytest.importorskip("gradio")
expect = pytest.importorskip("playwright.sync_api").expect


@contextmanager
def open_demo(page, checkpoint, *options, program=("-m", "clipmini")):
    command = [sys.executable, *program, "demo", "--ckpt_path", checkpoint, *options]
    Path("tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(Path("tmp").absolute())}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("Open"))
            assert address.startswith("http://127.0.0.1:")
            page.goto(address)
            yield address
        finally:
            server.send_signal(signal.SIGINT)  # with the tab still open
    assert list(Path("tmp").glob("clipmini-demo-*")) == []


def submit_query(page, text):
    query = page.get_by_label(re.compile("Search .* photos"))
    query.fill(text)
    query.press("Enter")


def save_rotated_image(path, color):
    """Save an image with EXIF rotation whose upright aspect ratio is 2:1."""
    exif = Image.Exif()
    exif[0x0112] = 6
    draw_shape(color, "square", "top").resize((128, 64)).transpose(Image.Transpose.ROTATE_90).save(
        path, exif=exif.tobytes()
    )


def assert_upright(page, selector):
    is_wide = "s => { const image = document.querySelector(s); return image?.naturalWidth > image?.naturalHeight }"
    page.wait_for_function(is_wide, arg=selector)


def test_shapes_demo_at_phone_width(page, shapes_model):
    page.set_viewport_size({"width": 390, "height": 800})
    hits, note = page.locator("#hits .caption-label"), page.get_by_label("Note")
    with open_demo(page, shapes_model) as address:
        expect(note).to_have_value(re.compile("all 243 shapes"))
        suggestion = page.get_by_role("button", name=re.compile("circle|square|triangle")).first
        suggestion.click()
        expect(hits.first).to_contain_text(suggestion.inner_text().replace(" ", "_"))
        submit_query(page, "red circle")
        expect(hits.first).to_contain_text("red_circle")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("#hits img").first.bounding_box()["y"] < 400
        submit_query(page, " ")
        expect(note).to_have_value("Type a caption to search for.")
        submit_query(page, "red <b>zebra</b>")
        expect(note).to_have_value("The model does not know: <, b, >, zebra")

        page.get_by_role("tab", name="Photo to text").click()
        draw_shape("blue", "square", "top").save("photo.png")
        page.locator("input[type=file]").first.set_input_files("photo.png")
        expect(page.get_by_text("blue square top").first).to_be_attached()
        labels = page.get_by_label("Your own labels")
        labels.fill("red circle\uff0c<i>blue</i> square")
        expect(page.get_by_text("<i>blue</i> square").first).to_be_attached()
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"{address}gradio_api/file={Path('photo.png').absolute()}")


def test_directory_demo_handles_rotated_missing_and_invalid_files(page, shapes_model, gallery):
    pytest.importorskip("pillow_heif")
    Path("gallery/red/circle.png").unlink()
    save_rotated_image("gallery/red/turned.jpg", "red")
    hits = page.locator("#hits .caption-label")
    with open_demo(page, shapes_model, "--images", gallery):
        Path("gallery/orange/circle.png").unlink()
        submit_query(page, "red square")
        expect(hits).to_have_count(8)
        expect(hits.first).to_contain_text("turned.jpg")
        assert_upright(page, "#hits img")
        expect(page.locator("#selection")).to_be_hidden()

        page.locator("#hits img").first.click()
        expect(page.get_by_label("Where it is")).to_have_value(str(Path("gallery/red/turned.jpg").absolute()))
        expect(page.locator("#selection img")).to_have_count(2)
        assert_upright(page, "#selection img")
        page.get_by_role("button", name="More like this").click()
        expect(page.get_by_label("Note")).to_have_value(re.compile(r"Photos like .*turned.jpg"))
        expect(page.locator("#selection")).to_be_hidden()

        Path("broken.jpg").write_bytes(b"not a photo")
        for name in ("turned.jpg", "turned.heic", "broken.jpg"):
            page.reload()
            page.get_by_role("tab", name="Photo to text").click()
            if name != "broken.jpg":
                save_rotated_image(name, "blue")
            page.locator("input[type=file]").first.set_input_files(name)
            if name != "broken.jpg":
                assert_upright(page, "#upload img")
        expect(page.get_by_label("Remark")).to_have_value(re.compile("Cannot read broken.jpg"))


# Delays the first saliency map, and any query for blue.
SLOW_DEMO = """
import itertools, time
from clipmini.cli import main
from clipmini.reporting import demo
overlay, encode, calls = demo.overlay_saliency, demo.Encoder.encode_texts, itertools.count()
demo.overlay_saliency = lambda *args: time.sleep(0 if next(calls) else 3) or overlay(*args)
demo.Encoder.encode_texts = lambda self, texts, **kw: time.sleep(3 * (texts == ["blue"])) or encode(self, texts, **kw)
main()
"""


def test_last_action_wins_and_progress_shows(page, shapes_model, gallery):
    hits, note, saliency = (
        page.locator("#hits .caption-label"),
        page.get_by_label("Note"),
        page.locator("#selection img").nth(1),
    )
    for path in Path(gallery).glob("*/circle.png"):
        path.rename(path.with_stem(path.parent.name))
    with open_demo(page, shapes_model, "--images", gallery, program=("-c", SLOW_DEMO)):
        submit_query(page, "blue")
        expect(note).to_have_value("Searching…")
        submit_query(page, "red")
        expect(hits.first).to_contain_text("red.png")
        page.wait_for_timeout(4000)
        assert "red.png" in hits.first.inner_text()
        assert "Click a photo" in note.input_value()

        page.locator("#hits img").first.click()
        expect(page.get_by_text("computing…")).to_be_visible()
        page.locator("#hits img").nth(3).click()
        expect(saliency).to_be_visible()
        expected_source = saliency.get_attribute("src")
        page.wait_for_timeout(4000)
        assert saliency.get_attribute("src") == expected_source
        assert page.get_by_label("Where it is").input_value().endswith(hits.nth(3).inner_text().split()[-1])


def test_upload_finds_similar_photos_and_is_replaceable(page, shapes_model, gallery):
    for path in Path(gallery).glob("*/circle.png"):
        path.rename(path.with_stem(path.parent.name))
    Path(gallery, "broken.jpg").write_bytes(b"not a photo")
    with open_demo(page, shapes_model, "--images", gallery):
        expect(page.get_by_label("Note")).to_have_value(re.compile("Skipped 1: broken.jpg"))
        page.get_by_role("tab", name="Photo to text").click()
        for color in ("blue", "red"):
            draw_shape(color, "circle", "center").save("upload.png")
            page.locator("input[type=file]").first.set_input_files("upload.png")
            expect(page.locator("#similar .caption-label").first).to_contain_text(f"{color}.png")
        page.get_by_label("Your own labels").fill(", ".join(f"{color} circle" for color in COLORS))
        expect(page.get_by_role("gridcell", name="red circle")).to_be_attached()
        assert page.get_by_label("Remark").input_value() == ""


def test_busy_port_is_named(run_failing, shapes_model, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", "restored after the test")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"--port {port} is in use" in run_failing("demo", "--ckpt_path", shapes_model, "--port", port)
