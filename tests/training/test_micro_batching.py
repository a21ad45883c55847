import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same_checkpoint, find_checkpoint, read_curve, write_captioned_shapes

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.io import cache


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


NO_BATCH_NORM = ["--model.image.stem=[]", "--model.image.pooling=cls", "--model.text.pooling=end"]
DDP = ["--trainer.devices=2", "--trainer.strategy=ddp"]
ONE_STEP = ["--trainer.max_steps=1", "--trainer.precision=32-true", "--model.optimizer.muon_lr_scale=null"]
CLIPMINI = [sys.executable, "-m", "clipmini"]


def read_first_gradients(root):
    """Recover the first step's gradients from Adam's first moment, which is a tenth of them."""
    states = Checkpoint.read(find_checkpoint(root)).contents["optimizer_states"][0]["state"]
    return torch.cat([10 * state["exp_avg"].flatten() for state in states.values()])


def assert_same_gradients(root, other):
    assert read_first_gradients(root).abs().max() > 0.01
    torch.testing.assert_close(read_first_gradients(root), read_first_gradients(other), atol=1e-5, rtol=1e-5)


def run(*args, **options):
    return subprocess.run(list(map(str, args)), check=True, capture_output=True, text=True, timeout=200, **options)


def test_micro_batch_gradients_match_full_batch(run_cli, tiny):
    run_cli(*tiny, *ONE_STEP, *NO_BATCH_NORM, "--trainer.default_root_dir=whole")
    run_cli(*tiny, *ONE_STEP, *NO_BATCH_NORM, "--model.micro_batch_size=5")
    assert_same_gradients(".", "whole")


def test_sigmoid_loss_gradients_match_with_micro_batches_and_ddp(run_cli, tiny):
    args = [*tiny, *ONE_STEP, *NO_BATCH_NORM, "--model.text.word_dropout=0", "--model.loss=sigmoid"]
    run_cli(*args, "--trainer.default_root_dir=whole")
    run(*CLIPMINI, *args, *DDP, "--model.micro_batch_size=3")
    assert compute_relative_error(read_first_gradients("."), read_first_gradients("whole")) < 1e-5


def test_self_supervised_loss_covers_the_global_batch(run_cli, tiny):
    args = [*tiny, *ONE_STEP, "--model.self_supervision=10", "--trainer.log_every_n_steps=1"]
    args += ["--model.temperature=100"]  # the loss is then the log of the batch size, whichever crops a process samples
    run_cli(*args, "--trainer.default_root_dir=whole")
    run(*CLIPMINI, *args, *DDP)
    [(_, actual)], [(_, expected)] = (read_curve(find_checkpoint(root), "train/loss") for root in (".", "whole"))
    assert actual == pytest.approx(expected, rel=0.01)


def test_embedding_batch_norm_uses_global_batch(run_cli, tiny):
    args = [*tiny, *ONE_STEP, *NO_BATCH_NORM, "--model.text.word_dropout=0"]
    args += ["--model.image.standardise=true", "--model.text.standardise=true"]
    run_cli(*args, "--trainer.default_root_dir=whole")
    run(*CLIPMINI, *args, *DDP, "--model.micro_batch_size=3")
    assert (
        compute_relative_error(read_first_gradients("."), read_first_gradients("whole")) < 1e-4
    )  # it amplifies rounding errors


def test_batch_norm_counts_each_micro_batch_once(run_cli, tiny):
    run_cli(*tiny, *ONE_STEP, "--model.micro_batch_size=4")
    weights = Checkpoint.read(find_checkpoint(".")).contents["state_dict"]
    assert {int(count) for name, count in weights.items() if name.endswith("num_batches_tracked")} == {3}


def test_ddp_matches_single_process_and_shares_cache_and_run_directory(run_cli, tiny):
    args = [*tiny, *ONE_STEP, *NO_BATCH_NORM, "--model.text.word_dropout=0"]
    run_cli(*args, "--trainer.default_root_dir=one")
    run(*CLIPMINI, *args, *DDP, "--model.micro_batch_size=3", env=os.environ | {"CLIPMINI_CACHE": "cache"})
    assert_same_gradients(".", "one")
    assert len(list(Path().glob("lightning_logs/*/*"))) == 1
    with cache.open_database(Path("cache")) as database:
        assert ("decoded images", 120) in [row[:2] for row in database.get_usage()]


def test_ddp_metrics_match_with_uneven_shards(run_cli, tiny):
    directory = write_captioned_shapes(Path("many"), 150)
    rows = (directory / "captions.csv").read_text().splitlines()[1:]
    splits = [f"{row},{'train' if row < '010' else 'val' if row < '145' else 'test'}" for row in rows]  # three batches
    (directory / "captions.csv").write_text("\n".join(["image,caption,split", *splits]))
    run(*CLIPMINI, *tiny, *DDP, "--data.source=many", "--trainer.max_steps=3", "--validations=1")
    [(_, training_value)] = read_curve(find_checkpoint("."), "val/loss")  # requires synchronized BatchNorm statistics
    assert f"val/loss {training_value:.4f}" in run_cli("validate", "--ckpt_path=best").out
    assert run(*CLIPMINI, "validate", "--ckpt_path=best", *DDP).stdout == run_cli("validate", "--ckpt_path=best").out


def test_ddp_uses_one_cca_projection(run_cli, tiny):
    assert run(*CLIPMINI, *tiny, *DDP, "--model.refit=true", "--trainer.max_steps=2").stderr.count("it is kept") == 1
    [(_, training_value)] = read_curve(find_checkpoint("."), "val/loss")
    assert f"val/loss {training_value:.4f}" in run_cli("validate", "--ckpt_path=best").out


def test_ddp_resumes_exactly(tiny):
    args = [*CLIPMINI, *map(str, tiny), *DDP, "--trainer.max_steps=60", "--validations=15"]
    run(*args, "--trainer.default_root_dir=straight")
    process = subprocess.Popen(args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert any(line.startswith("step") for line in process.stderr)
    process.send_signal(signal.SIGTERM)
    command = shlex.split(process.communicate()[0].splitlines()[-1])
    assert 0 < Checkpoint.read(find_checkpoint(".")).step < 60
    run(*CLIPMINI, *command[1:])
    for name in ("last", "best"):
        assert_same_checkpoint(find_checkpoint(".", name), find_checkpoint("straight", name))
    assert read_curve(find_checkpoint("."), "val/rsum") == read_curve(find_checkpoint("straight"), "val/rsum")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["lightning", "torchrun"])
def test_two_nodes_on_loopback(run_cli, tiny, launcher):
    args = [*map(str, tiny), *ONE_STEP, *NO_BATCH_NORM, "--model.text.word_dropout=0"]
    run_cli(*args, "--trainer.default_root_dir=one")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    nodes = []
    for rank in "01":
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "clipmini"]
        command = [*(torchrun if launcher == "torchrun" else CLIPMINI), *args, "--trainer.num_nodes=2", DDP[1]]
        position = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NODE_RANK": rank}
        nodes.append(subprocess.Popen(command, env=os.environ | position))
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert_same_gradients(".", "one")
    assert len(list(Path().glob("lightning_logs/*/*"))) == 1


@pytest.mark.slow
def test_compiled_gradients_match_eager(run_cli, tiny):
    run_cli(*tiny, *ONE_STEP, "--trainer.default_root_dir=plain")
    run_cli(*tiny, *ONE_STEP, "--model.compile=true")
    assert_same_gradients(".", "plain")
