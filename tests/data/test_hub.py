"""The first download, by the real `datasets` client from a mock Hub."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import REPOSITORY, find_checkpoint
from mock_hub import COMMIT, MockHub
from safetensors.torch import load_file

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint

CLIPMINI = [sys.executable, "-m", "clipmini"]
INSPECT = ["inspect", "--json", "--data.source=jxie/flickr8k"]
SPLITS = {"train": range(40), "validation": range(40, 52), "test": range(52, 60)}
TWO_CONFIGURATIONS = b"""---
configs:
- {config_name: small, data_files: [{split: train, path: data/validation-*}]}
- {config_name: large, data_files: [{split: train, path: data/train-*}]}
---
"""

# Every write of a downloaded file fails as it would on a full disk.
FULL_DISK_PROGRAM = """
import errno, huggingface_hub.file_download, clipmini.cli
download = huggingface_hub.file_download.http_get
def fail(url, *args, **options):
    if url.endswith(".parquet"):
        raise OSError(errno.ENOSPC, "No space left on device")
    download(url, *args, **options)
huggingface_hub.file_download.http_get = fail
clipmini.cli.main()
"""


@pytest.fixture
def hub(image_directory):
    files = {"README.md": b"# Flickr8k\n"}
    for split, numbers in SPLITS.items():
        images = [{"bytes": (image_directory / f"{number:03}.png").read_bytes(), "path": None} for number in numbers]
        captions = {f"caption_{slot}": [f"a photo numbered {number} {slot}" for number in numbers] for slot in range(5)}
        file = io.BytesIO()
        datasets.Dataset.from_dict({"image": images, **captions}).cast_column("image", datasets.Image()).to_parquet(
            file
        )
        files[f"data/{split}-00000-of-00001.parquet"] = file.getvalue()
    server = MockHub("jxie/flickr8k", files)
    yield server
    server.stop()


def run(hub, *args, program=CLIPMINI, **environment):
    environment = hub.get_environment(Path.cwd()) | environment
    return subprocess.run([*program, *args], env=environment, capture_output=True, text=True, timeout=200)


def test_download_survives_sigint_and_rate_limit_then_works_offline(hub):
    fit = ["fit", "--config", f"{REPOSITORY}/configs/flickr8k.yaml", "--trainer.max_steps=1", "--data.image_size=32"]
    hub.should_stall = True
    first = subprocess.Popen([*CLIPMINI, *fit], env=hub.get_environment(Path.cwd()), stderr=subprocess.PIPE, text=True)
    assert hub.has_stalled.wait(100)
    first.send_signal(signal.SIGINT)
    assert "Traceback" not in first.communicate(timeout=30)[1]
    assert first.returncode == 130
    assert not any(map(Path.is_file, Path().rglob("*.incomplete")))

    hub.should_stall, hub.failure_count = False, 2
    second = run(hub, *fit, "--pictures=false")
    assert second.returncode == 0, second.stderr
    assert (hub.failure_count, Checkpoint.read(find_checkpoint(".")).step) == (0, 1)

    hub.stop()
    offline = run(hub, *INSPECT, CLIPMINI_CACHE="an empty one")
    assert json.loads(offline.stdout)["splits"] == {"train": 40, "val": 12, "test": 8}


def test_config_and_revision_are_selected(hub):
    hub.files["README.md"] = TWO_CONFIGURATIONS
    assert "--data.hub_config" in run(hub, *INSPECT).stderr
    assert json.loads(run(hub, *INSPECT, "--data.hub_config=small", "--data.hub_revision=v1").stdout)["images"] == 12


@pytest.mark.parametrize(
    ("failure", "advice"),
    [("gated", "hf auth login"), ("mistyped", "spelling"), ("revision", "--data.hub_revision"), ("full", "HF_HOME")],
)
def test_download_error_names_the_cause(hub, failure, advice):
    hub.is_gated = failure == "gated"
    options = {"mistyped": ["--data.source=jxie/gated-config-space"], "revision": ["--data.hub_revision=v9"]}.get(
        failure, []
    )
    program = [sys.executable, "-c", FULL_DISK_PROGRAM] if failure == "full" else CLIPMINI
    failed = run(hub, *INSPECT, *options, program=program)
    assert failed.returncode == 1
    assert "Traceback" not in failed.stderr
    assert advice in failed.stderr.split("error: ")[1].splitlines()[0]


def test_dataset_download_is_retried_after_503(hub):
    hub.failure_count, hub.failure_status = 2, 503
    assert json.loads(run(hub, *INSPECT, "--data.source=jxie/flickr8k@v1").stdout)["images"] == 60
    assert hub.failure_count == 0


def test_model_with_pickled_weights_and_a_revision_is_downloaded_after_503(encoders):
    files = {path.name: path.read_bytes() for path in encoders["clip"].iterdir() if path.suffix != ".safetensors"}
    torch.save(load_file(encoders["clip"] / "model.safetensors"), weights := io.BytesIO())
    hub = MockHub("owner/clip", files | {"pytorch_model.bin": weights.getvalue()})
    hub.failure_count, hub.failure_status = 1, 503
    Path("texts.txt").write_text("red circle")
    embed = ["embed", "--captions=texts.txt", "--output=out.npz"]
    try:
        assert "no such revision" in run(hub, *embed, "--model.pretrained=owner/clip@v9").stderr
        assert "spelling" in run(hub, *embed, "--model.pretrained=owner/gated").stderr
        result = run(hub, *embed, "--model.pretrained=owner/clip@v1")
    finally:
        hub.stop()
    assert (result.returncode, hub.failure_count) == (0, 0), result.stderr
    expected = clipmini.load(pretrained=encoders["clip"]).encode_texts(["red circle"])
    np.testing.assert_allclose(np.load("out.npz")["text_embeddings"], expected, atol=1e-5)


def test_adapter_downloads_its_base_model_at_the_stored_revision(encoders):
    hub = MockHub("owner/clip", {path.name: path.read_bytes() for path in encoders["clip"].iterdir()})
    Path("texts.txt").write_text("red circle")
    commands = [
        [
            "fit",
            "--config=finetune",
            "--model.pretrained=owner/clip",
            "--data.source=shapes",
            "--trainer.max_steps=2",
            "--model.lr=0.01",
        ],
        ["export", "--ckpt_path=last", "--output=native"],
        ["export", "--ckpt_path=native", "--output=adapter", "--format=adapter"],  # a copy keeps its origin
    ]
    try:
        for command in commands:
            assert (result := run(hub, *command)).returncode == 0, result.stderr
        result = run(hub, "embed", "--ckpt_path=adapter", "--captions=texts.txt", "--output=out.npz", HF_HOME="empty")
    finally:
        hub.stop()
    assert "Downloading owner/clip" in result.stderr
    assert COMMIT in Path("adapter/README.md").read_text()
    expected = clipmini.load("native").encode_texts(["red circle"])
    np.testing.assert_allclose(np.load("out.npz")["text_embeddings"], expected, atol=1e-5)


class CodeInPickle:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_code_in_pickled_weights_is_not_executed(run_failing, encoders, image_directory):
    shutil.copytree(encoders["clip"], "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"logit_scale": CodeInPickle()}, "model/pytorch_model.bin")
    assert "cannot be loaded" in run_failing(
        "search", "--model.pretrained=model", "--images", image_directory, "--text=red"
    )
    assert not Path("executed").exists()
