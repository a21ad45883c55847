import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from helpers import TINY, assert_same_checkpoint, assert_same_run, find_checkpoint, read_curve, write_captioned_shapes

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.runs import lock_run
from clipmini.training.callbacks import checkpointing
from clipmini.training.callbacks.run_directory import RunLogger
from clipmini.training.callbacks.stopping import SignalHandler, TimeLimit


@pytest.mark.parametrize(
    "options",
    [
        ["--trainer.max_steps=14"],
        ["--trainer.max_epochs=4", "--trainer.log_every_n_steps=3"],
        ["--trainer.max_steps=14", "--trainer.val_check_interval=3"],
        ["--trainer.max_epochs=14", "--data.batch_size=48"],
    ],
)
def test_resume_is_exact_at_every_step(run_cli, run_interrupted, tiny, options):
    run_cli(*tiny, *options, "--trainer.default_root_dir=straight")
    run_interrupted(1, *tiny, *options)
    for step in (2, 3, 4, 5, 8, 9, 12, 13):  # an epoch has four steps
        run_interrupted(step, "fit", "--config", TINY, "--ckpt_path=last")
    output = run_cli("fit", "--config", TINY, "--ckpt_path=last")
    assert "version_0/checkpoints/last.ckpt at step 13" in output.err
    assert_same_run(".", "straight")


def start_process(*args):
    command = [sys.executable, "-m", "clipmini", *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)


def wait_for_validation(process):
    assert any(line.startswith("step") for line in process.stderr), "the run ended early"


@pytest.mark.parametrize(
    "length", ["--trainer.max_steps=162", pytest.param("--trainer.max_epochs=40", marks=pytest.mark.slow)]
)
def test_resume_is_exact_after_signals_and_sigkill(run_cli, tiny, length):
    args = [*tiny, length, "--validations=20"]
    run_cli(*args, "--trainer.default_root_dir=straight")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGHUP):
        process = start_process(*args)
        wait_for_validation(process)
        time.sleep(0.05)
        process.send_signal(number)
        output, errors = process.communicate()
        assert "Traceback" not in errors
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            args = shlex.split(output.splitlines()[-1])[1:]
    run_cli(*args)
    assert_same_run(".", "straight")


def test_event_file_of_immediate_resume_sorts_last():
    time.sleep(1 - time.time() % 1)
    earlier = Path(f"events.out.tfevents.{int(time.time())}.~")  # sorts after any host's name
    earlier.touch()
    logger = RunLogger()
    logger.open_writer(Path(), resumed_step=1)
    logger.finalize("success")
    assert sorted(Path().glob("events.*"))[:-1] == [earlier]


def test_second_sigint_exits_immediately(monkeypatch):
    monkeypatch.setattr(os, "_exit", sys.exit)
    signals = SignalHandler()
    signals.handle_signal(signal.SIGINT, None)
    with pytest.raises(SystemExit, match="130"):
        signals.handle_signal(signal.SIGINT, None)


def test_checkpoint_is_saved_at_time_interval(run_cli, tiny, monkeypatch):
    encode_image = []
    monkeypatch.setattr(checkpointing, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Checkpoint, "write", lambda self, path: encode_image.append((path.name, self.step)))
    run_cli(*tiny, "--trainer.max_steps=3")
    assert [step for name, step in encode_image if name == "last.ckpt"] == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_checkpoint_survives_sigkill_during_write(shapes_model):
    state, target, rng = Checkpoint.read(shapes_model).contents, Path("last.ckpt"), random.Random(0)
    Checkpoint(state).write(target)
    for _ in range(50):
        if (child := os.fork()) == 0:
            try:
                while True:
                    Checkpoint(state).write(target)
            finally:
                os._exit(1)
        time.sleep(rng.uniform(0.01, 0.08))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert Checkpoint.read(target).step == state["global_step"]


@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict"])
def test_missing_run_raises(run_failing, command):
    assert "no run with a checkpoint" in run_failing(command, "--config=shapes", "--ckpt_path=last")
    assert not Path("lightning_logs").exists()


@pytest.mark.parametrize(
    "option",
    ["--model.lr=0.1", "--data.batch_size=4", "--seed_everything=9", "--model.image.width=32", "--trainer.max_steps=2"],
)
def test_immutable_setting_change_names_the_option(run_interrupted, run_failing, tiny, option):
    run_interrupted(3, *tiny)
    assert option.split("=")[0] in run_failing("fit", "--ckpt_path=last", option)


def test_only_recipe_edits_apply_on_resume(run_cli, run_interrupted, run_failing, image_directory):
    recipe = yaml.safe_load(TINY.read_text())
    Path("mine.yaml").write_text(yaml.dump(recipe))
    run_interrupted(3, "fit", "--config=mine.yaml", f"--data.source={image_directory}", "--model.lr=0.001")
    recipe["trainer"]["max_steps"] = 6
    Path("mine.yaml").write_text(yaml.dump(recipe))
    run_cli("fit", "--config=mine.yaml", "--ckpt_path=last")
    assert Checkpoint.read(find_checkpoint(".")).step == 6
    recipe["model"]["lr"] = 0.5
    Path("mine.yaml").write_text(yaml.dump(recipe))
    assert "--model.lr" in run_failing("fit", "--config=mine.yaml", "--ckpt_path=last")


def test_finished_run_continues_only_with_higher_limit(run_cli, tiny):
    run_cli(*tiny, "--trainer.max_steps=6")
    assert "finished at step 6" in run_cli("fit", "--ckpt_path=last").out
    run_cli("fit", "--ckpt_path=last", "--trainer.max_epochs=3")
    rates = read_curve(find_checkpoint("."), "train/lr")
    assert [step for step, _ in rates] == list(range(1, 13))
    assert rates[6][1] == pytest.approx(0.003 / 2)  # the midpoint of the longer cosine schedule


def test_moved_run_and_data_resume(run_cli, run_interrupted, tiny, image_directory):
    run_cli(*tiny, "--trainer.default_root_dir=straight")
    shutil.copytree(image_directory, "here")
    run_interrupted(6, *tiny, "--data.source=here")
    Path("here").rename("there")
    shutil.move("lightning_logs", "moved/lightning_logs")
    run_cli("fit", "--ckpt_path", find_checkpoint("moved"), "--data.source=there")
    assert_same_run("moved", "straight")


def test_changed_data_is_detected(run_interrupted, run_failing, tiny):
    table = write_captioned_shapes(Path("mine")) / "captions.csv"
    run_interrupted(3, *tiny, "--data.source=mine")
    table.write_text(table.read_text().replace("red", "crimson"))
    assert "has changed since this run began" in run_failing("fit", "--ckpt_path=last")


def test_run_directory_is_locked(run_interrupted, run_failing, tiny):
    run_interrupted(3, *tiny)
    lock = lock_run(find_checkpoint(".").parent.parent)
    assert "Another process" in run_failing("fit", "--ckpt_path=last")
    lock.release()


def test_resume_from_best_uses_new_run_directory(run_cli, run_interrupted, tiny):
    run_interrupted(10, *tiny)
    first = find_checkpoint(".")
    run_cli("fit", "--ckpt_path", first.with_name("best.ckpt"))
    assert Checkpoint.read(first).step == 10
    assert "version_1" in str(find_checkpoint("."))


def test_init_from_extends_vocabulary_and_keeps_embeddings(run_cli, shapes_model, image_directory):
    run_cli(
        "fit",
        "--init_from",
        shapes_model,
        f"--data.source={image_directory}",
        "--model.lr=0",
        "--trainer.max_steps=1",
        "--pictures=false",
    )
    old, new = (Checkpoint.read(path).architecture for path in (shapes_model, find_checkpoint(".")))
    assert new.vocabulary[: len(old.vocabulary)] == old.vocabulary
    assert "thing" in new.vocabulary[len(old.vocabulary) :]
    old, new = (clipmini.load(path).clip for path in (shapes_model, find_checkpoint(".")))
    old_vectors = old.text_tower.token_embedding.weight
    assert torch.equal(new.text_tower.token_embedding.weight[: len(old_vectors)], old_vectors)


def test_resume_is_exact_with_any_worker_count(run_cli, run_interrupted, tiny):
    run_cli(*tiny, "--trainer.default_root_dir=straight")
    run_interrupted(3, *tiny, "--data.num_workers=2")
    run_interrupted(9, "fit", "--ckpt_path=last", "--data.num_workers=0")
    run_cli("fit", "--ckpt_path=last", "--data.num_workers=1")
    assert_same_run(".", "straight")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_process_group_saves_with_workers(tiny, signal_number):
    process = start_process(*tiny, "--trainer.max_steps=2000", "--validations=500", "--data.num_workers=2")
    wait_for_validation(process)
    os.killpg(process.pid, signal_number)
    output, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (128 + signal_number, False)
    assert "Saved at step" in output


def test_workers_exit_after_sigkill(tiny):
    process = start_process(*tiny, "--trainer.max_steps=2000", "--validations=500", "--data.num_workers=2")
    wait_for_validation(process)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    _, survivors = psutil.wait_procs(descendants, timeout=15)
    assert len(descendants) >= 2
    assert [survivor for survivor in survivors if survivor.status() != psutil.STATUS_ZOMBIE] == []


def test_first_resume_purges_later_steps_in_tensorboards_python_loader(run_cli, run_interrupted, tiny):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    checkpoint_callback = {"class_path": "lightning.pytorch.callbacks.ModelCheckpoint"}
    checkpoint_callback["init_args"] = {
        "dirpath": "saved",
        "filename": "{step}",
        "every_n_train_steps": 4,
        "save_top_k": -1,
    }
    callbacks = f"--trainer.callbacks={json.dumps([checkpoint_callback])}"
    run_interrupted(7, *tiny, callbacks)
    shutil.copy("saved/step=4.ckpt", find_checkpoint("."))  # as after a crash at step 7
    run_cli("fit", "--ckpt_path=last", callbacks)
    events = EventAccumulator(str(find_checkpoint(".").parents[1]), size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == list(range(1, 23))
    report = subprocess.run(
        [sys.executable, "-m", "clipmini", "report", "--ckpt_path=last", "--output=report"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Purging" not in report.stderr


def test_early_stopped_run_resumes_only_with_more_patience(run_cli):
    output = run_cli("fit", "--model.lr=0", "--early_stopping=2", "--validations=100", "--pictures=false").out
    assert "stopped early at step 9" in output
    assert "raise --early_stopping above 2" in run_cli("fit", "--ckpt_path=last").out
    assert "stopped early at step 15" in run_cli("fit", "--ckpt_path=last", "--early_stopping=4").out


def test_resume_ignores_file_names_and_row_order(run_cli, run_interrupted, tiny, image_directory):
    run_cli(*tiny, "--trainer.default_root_dir=straight")
    table = shutil.copytree(image_directory, Path("mine")) / "captions.csv"
    run_interrupted(6, *tiny, "--data.source=mine")
    header, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, *reversed(rows)]).replace("002.png", "zebra.png"))
    Path("mine/002.png").rename("mine/zebra.png")
    run_cli("fit", "--ckpt_path=last")
    assert_same_run(".", "straight")


def test_command_printed_at_time_limit_resumes(run_cli, tiny, monkeypatch):
    monkeypatch.setattr(TimeLimit, "time_elapsed", lambda self, *_: self._offset + self.steps, raising=False)
    monkeypatch.setattr(TimeLimit, "steps", 0, raising=False)  # each step takes one second
    monkeypatch.setattr(TimeLimit, "on_train_batch_start", lambda self, *_: setattr(self, "steps", self.steps + 1))
    run_cli(*tiny, "--trainer.default_root_dir=straight")
    args = [*tiny, "--trainer.max_time=00:00:00:09"]
    for step in (9, 18):
        output = run_cli(*args).out
        assert f"not finished: it stopped at step {step} of 22" in output
        args = shlex.split(output.splitlines()[-1])[1:]
    assert "not finished" not in run_cli(*args).out
    assert_same_checkpoint(find_checkpoint("."), find_checkpoint("straight"))


@pytest.mark.parametrize("seconds", [0.3, 1.0, 2.0])
def test_sigint_during_startup_exits_without_traceback(tiny, seconds):
    process = start_process(*tiny, "--trainer.max_steps=100000")
    time.sleep(seconds)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=30)
    assert (process.returncode, "Traceback" in errors) == (130, False)


def test_tensorboard_shows_latest_settings_and_recall_sum(run_cli, tiny):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

    run_cli(*tiny, "--trainer.max_steps=3")
    run_cli("fit", "--ckpt_path=last", "--trainer.max_steps=7")
    stored = EventAccumulator(str(find_checkpoint(".").parents[1])).Reload().PluginTagToContent("hparams")
    settings = parse_session_start_info_plugin_data(stored[SESSION_START_INFO_TAG]).hparams
    assert settings["trainer.max_steps"].number_value == 7
    (_, fractions), (_, shown) = (
        read_curve(find_checkpoint("."), f"val/{name}")[-1] for name in ("rsum", "recall_sum")
    )
    assert shown == pytest.approx(100 * fractions)
