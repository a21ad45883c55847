import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, find_checkpoint, write_captioned_shapes
from pretrained_models import write_pretrained_models

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.cli import main
from clipmini.data.readers import scenes
from clipmini.data.readers.shapes import COLORS, SHAPES, draw_shape
from clipmini.devices import select_device
from clipmini.training.module import ClipModule


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if item.get_closest_marker("accelerator") and select_device().type == "cpu":
            item.add_marker(pytest.mark.skip(reason="needs MPS or CUDA"))


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Disable the network and the user's caches, and use one thread here and in child processes."""
    root = tmp_path_factory.mktemp("home")
    os.environ.update(CLIPMINI_CACHE=str(root / "cache"), HF_HOME=str(root / "hf"), HF_HUB_OFFLINE="1")
    os.environ.update(OMP_NUM_THREADS="1")
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it is ignored, and child processes would inherit that
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def limit_scene_count(monkeypatch):
    monkeypatch.setattr(scenes, "SCENE_COUNTS", {"train": 300, "val": 40, "test": 40})


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in this process and returns its captured output."""

    def run(*args):
        capsys.readouterr()
        main([str(arg) for arg in args])
        return capsys.readouterr()

    return run


@pytest.fixture
def run_failing(run_cli, capsys):
    """Return a function that runs a command that must fail, and returns its stderr."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            run_cli(*args)
        assert stop.value.code not in (0, None)
        return capsys.readouterr().err

    return run


@pytest.fixture(scope="session")
def shapes_run(tmp_path_factory, isolate_environment):
    """Run `clipmini fit` with no options in a subprocess."""
    root = tmp_path_factory.mktemp("shapes")
    process = subprocess.run([sys.executable, "-m", "clipmini", "fit"], cwd=root, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return root, process


@pytest.fixture(scope="session")
def shapes_model(shapes_run):
    return find_checkpoint(shapes_run[0], "best")


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A directory of 60 images, and captions.csv with one to three captions each."""
    return write_captioned_shapes(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def tiny(image_directory):
    return ["fit", "--config", TINY, f"--data.source={image_directory}"]


@pytest.fixture(scope="session")
def encoders(tmp_path_factory, isolate_environment):
    """Directories of tiny, randomly initialized pretrained models, by name."""
    transformers = pytest.importorskip("transformers")
    image, text = tmp_path_factory.mktemp("image_encoder"), tmp_path_factory.mktemp("text_encoder")
    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**small, image_size=56, patch_size=14)).save_pretrained(image)
    (image / "preprocessor_config.json").write_text('{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}')
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "in", "at", "the", *COLORS, *SHAPES]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(text)
    config = transformers.BertConfig(**small, vocab_size=len(words), intermediate_size=16)
    transformers.BertModel(config).save_pretrained(text)
    return {"image": image, "text": text, **write_pretrained_models(tmp_path_factory.mktemp("published"))}


@pytest.fixture(scope="session", autouse=True)
def bind_gloo_to_loopback():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture
def run_interrupted(run_cli, monkeypatch):
    """Return a function that runs a command and sends SIGINT during `step`."""

    def run(step, *args):
        def send_sigint(self, *_):
            if self.global_step == step:
                os.kill(os.getpid(), signal.SIGINT)

        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(ClipModule, "on_train_batch_end", send_sigint)
            run_cli(*args)
        assert stop.value.code == 130
        assert Checkpoint.read(find_checkpoint(".")).step == step

    return run


@pytest.fixture
def gallery():
    """A directory with one circle of each color, in a subdirectory named after the color."""
    for color in COLORS:
        Path("gallery", color).mkdir(parents=True)
        draw_shape(color, "circle", "center").save(f"gallery/{color}/circle.png")
    return "gallery"
