import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from helpers import find_checkpoint, read_curve
from safetensors.torch import load_file

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.errors import ClipminiError
from clipmini.training.module import ClipModule


class CodeInPickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_invalid_checkpoint_error_names_the_cause(shapes_model, run_failing):
    state = Checkpoint.read(shapes_model).contents
    Path("cut.ckpt").write_bytes(shapes_model.read_bytes()[:5000])
    Path("empty.ckpt").touch()
    torch.save({"weights": torch.ones(1)}, "foreign.ckpt")
    torch.save(state | {"extra": CodeInPickle()}, "code.ckpt")
    torch.save(state | {"clipmini": {"format_version": 99}}, "newer.ckpt")
    causes = {"cut": "truncated", "empty": "truncated", "foreign": "not a clipmini", "code": "plain values"}
    for name, cause in (causes | {"newer": "Upgrade", "absent": "no checkpoint"}).items():
        assert cause in run_failing("test", "--ckpt_path", f"{name}.ckpt")
        with pytest.raises(ClipminiError, match=cause):
            clipmini.load(f"{name}.ckpt")
    assert not Path("ran").exists()


def test_stored_class_paths_are_not_instantiated(shapes_model, run_cli):
    state = Checkpoint.read(shapes_model).contents
    named = {"class_path": "no_such_module.Thing"}
    state["clipmini_run"]["settings"] |= {"trainer.callbacks": [named], "trainer.logger": named["class_path"]}
    torch.save(state, "theirs.ckpt")
    assert "val/rsum" in run_cli("validate", "--ckpt_path=theirs.ckpt").out


def test_full_disk_keeps_previous_checkpoint(shapes_model):
    target = Path(shutil.copy(shapes_model, "last.ckpt"))
    state, limits = Checkpoint.read(target).contents, resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(ClipminiError, match=r"Could not write .*previous file is intact"):
            Checkpoint(state).write(target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert target.read_bytes() == shapes_model.read_bytes()
    assert list(Path().iterdir()) == [target]


def test_read_only_disk_stops_the_run(run_failing, tiny, monkeypatch):
    def fail_as_read_only(path, content, write=Path.write_bytes):
        if "checkpoints" in path.parts:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_as_read_only)
    assert "last.ckpt: Read-only file system" in run_failing(*tiny)


def test_non_finite_loss_is_not_saved(run_failing, tiny, monkeypatch):
    compute_loss = ClipModule.compute_loss

    def fail(self, batch):
        loss, accuracy = compute_loss(self, batch)
        return loss * (torch.nan if self.global_step == 5 else 1), accuracy

    monkeypatch.setattr(ClipModule, "compute_loss", fail)
    assert "loss is nan at step 6" in run_failing(*tiny)
    state = Checkpoint.read(find_checkpoint(".")).contents
    assert state["global_step"] == 4
    state["state_dict"]["clip.logit_scale"] *= torch.nan
    with pytest.raises(ClipminiError, match="not finite"):
        Checkpoint(state).write(Path("bad.ckpt"))


def test_best_is_latest_maximum_and_last_is_final_step(shapes_model):
    scores = read_curve(shapes_model, "val/rsum")
    assert Checkpoint.read(shapes_model).step == max(scores, key=lambda point: point[::-1])[0]
    assert Checkpoint.read(shapes_model.with_name("last.ckpt")).step == scores[-1][0]


def flip_weight_bit(path, weights):
    content = bytearray(path.read_bytes())
    content[content.index(max(weights.values(), key=torch.numel).numpy().tobytes()) + 3] ^= 0x80
    path.write_bytes(content)


def test_flipped_bit_in_a_checkpoint_is_detected(shapes_model):
    flip_weight_bit(path := Path(shutil.copy(shapes_model, ".")), Checkpoint.read(shapes_model).weights)
    for load in (clipmini.load, ClipModule.load_from_checkpoint):
        with pytest.raises(ClipminiError, match="checksum"):
            load(path)


@pytest.mark.parametrize("export_format", ["clipmini", "transformers"])
def test_flipped_bit_in_an_export_is_detected(run_cli, run_failing, encoders, image_directory, export_format):
    run_cli("export", f"--model.pretrained={encoders['clip']}", "--output=out", f"--format={export_format}")
    assert len({path.stat().st_mode for path in Path("out").iterdir() if path.is_file()}) == 1
    flip_weight_bit(Path("out/model.safetensors"), load_file("out/model.safetensors"))
    option = "--ckpt_path=out" if export_format == "clipmini" else "--model.pretrained=out"
    assert "model.safetensors is damaged" in run_failing("search", option, "--images", image_directory, "--text=red")
