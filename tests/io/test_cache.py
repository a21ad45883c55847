import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import get_contents, load_splits, write_captioned_shapes

from clipmini.data.readers.shapes import draw_shape
from clipmini.errors import ClipminiError
from clipmini.io import cache, image_cache
from clipmini.io.cached_tensors import CachedTensors


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, use_temporary_directory):
    monkeypatch.setenv("CLIPMINI_CACHE", str(Path("cache").absolute()))


def test_only_new_content_is_decoded(monkeypatch):
    before, decoded, load = get_contents(load_splits(write_captioned_shapes(Path("mine")))), [], image_cache.load_image
    monkeypatch.setattr(image_cache, "load_image", lambda *args: decoded.append(1) or load(*args))
    os.utime("mine/000.png")
    Path("mine/001.png").chmod(0o600)
    assert get_contents(load_splits("mine")) == get_contents(load_splits(shutil.copytree("mine", "copy"))) == before
    assert not decoded
    draw_shape("red", "circle", "top").resize((50, 50)).save("mine/002.png")
    assert get_contents(load_splits("mine")) != before
    assert len(decoded) == 1


def cache_kilobytes(*names):
    """Cache and pin 1 kB per name, and return the tensors and the names that were computed."""
    items, made = CachedTensors("things", "test", names, (1000,), torch.uint8), []

    def make(rows):
        made.extend(names[row] for row in rows)
        return [(row, torch.ones(1000, dtype=torch.uint8)) for row in rows]

    items.compute_missing(make, 10)
    return items, made


def test_eviction_is_lru_and_skips_pinned_items(monkeypatch):
    monkeypatch.setenv("CLIPMINI_CACHE_GB", "0.000003")
    pinned, _ = cache_kilobytes("pinned")
    for name in ("used again", "forgotten", "used again", "new"):
        cache_kilobytes(name)
    assert pinned[[0]].sum() == 1000
    assert cache_kilobytes("pinned", "used again", "new", "forgotten")[1] == ["forgotten"]


def test_cache_command_clears_only_unpinned_items(run_cli):
    pinned, _ = cache_kilobytes("pinned")
    cache_kilobytes("idle", "also idle")
    Path("cache/notes.txt").write_text("mine")
    assert run_cli("cache").out.split("things")[1].split()[0] == "3"
    assert "in use" in run_cli("cache", "--clear").out
    del pinned
    run_cli("cache", "--clear")
    with cache.open_database() as database:
        assert database.get_usage() == []
    assert Path("cache/notes.txt").read_text() == "mine"


def test_insufficient_disk_space_is_detected_before_writing(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ClipminiError, match="CLIPMINI_CACHE"):
        load_splits(write_captioned_shapes(Path("mine")))
