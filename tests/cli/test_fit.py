import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    RECIPES,
    assert_same_checkpoint,
    assert_same_run,
    find_checkpoint,
    get_recipe_args,
    read_curve,
    read_events,
)
from lightning.pytorch.tuner.lr_finder import _LRFinder

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.evaluation.retrieval import Retrieval
from clipmini.reporting import figures
from clipmini.training.module import ClipModule


def test_default_fit_learns_shapes_without_extra_output(shapes_run, shapes_model):
    _, process = shapes_run
    for direction in ("i2t", "t2i"):
        assert read_curve(shapes_model, f"val/{direction}_r1")[-1][1] == 1
    assert process.stdout.splitlines()[-1].endswith(str(shapes_model))
    assert "chance" in process.stdout
    for noise in ("warn", "tip", "site-packages", "gpu available"):
        assert noise not in (process.stdout + process.stderr).lower()
    assert shapes_model.parents[1].match("lightning_logs/shapes/version_0")
    assert (shapes_model.parents[1] / "config.yaml").exists()


def test_tensorboard_has_scalars_figures_and_settings(shapes_model):
    events = read_events(shapes_model)
    expected = {f"train/{name}" for name in ("loss", "acc", "lr", "temperature", "pairs_per_s")}
    expected |= {f"val/{name}" for name in ("loss", "acc", "rsum", "i2t_r3", "t2i_r10", "i2t_median_rank")}
    assert expected <= set(events.Tags()["scalars"])
    assert set(events.Tags()["images"]) == {"val/heatmap", "val/image_to_text", "val/text_to_image"}
    assert {"hparams", "custom_scalars"} <= {m.plugin_data.plugin_name for m in events.summary_metadata.values()}
    assert "sprite" in (shapes_model.parents[1] / "projector_config.pbtxt").read_text()


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_trains_evaluates_and_loads(run_cli, recipe, image_directory, encoders):
    run_cli(
        "fit",
        *get_recipe_args(recipe, image_directory, encoders),
        "--trainer.max_steps=2",
        "--data.batch_size=8",
        "--pictures=false",
    )
    assert "step 2" in run_cli("test", "--config", recipe, "--ckpt_path=best").out
    model = clipmini.load(find_checkpoint(".", "best"))
    similarity = (
        model.encode_images([image_directory / "000.png"]) @ model.encode_texts(["red circle", "blue square"]).T
    )
    assert similarity.abs().max() <= 1
    assert similarity[0, 0] != similarity[0, 1]


def test_shapes_test_reports_shared_evaluation_split(run_cli, shapes_model):
    output = run_cli("test", "--ckpt_path", shapes_model).out
    assert "validate and test both score it" in output
    assert "test/rsum 6.0000" in output


def test_predict_matches_loaded_model(run_cli, tiny, image_directory):
    run_cli(*tiny)
    run_cli("predict", "--ckpt_path=best", "--output=out.npz")
    written, model = np.load("out.npz"), clipmini.load(find_checkpoint(".", "best"))
    images = model.encode_images([image_directory / name for name in written["image_ids"]])
    torch.testing.assert_close(images, torch.from_numpy(written["image_embeddings"]))
    texts = model.encode_texts(written["captions"].tolist())
    torch.testing.assert_close(texts, torch.from_numpy(written["text_embeddings"]))
    table = (image_directory / "captions.csv").read_text()
    assert all(f"{i},{c}\n" in table for i, c in zip(written["caption_image_ids"], written["captions"], strict=True))


@pytest.mark.parametrize(
    ("recipe", "option", "steps"), [("shapes", "--trainer.max_epochs=2", 6), ("shapes_cnn", "--trainer.max_steps=5", 5)]
)
def test_step_or_epoch_limit_overrides_recipe(run_cli, recipe, option, steps):
    run_cli(
        "fit", "--config", recipe, option, "--data.batch_size=64", "--trainer.log_every_n_steps=1", "--pictures=false"
    )
    rates = [rate for _, rate in read_curve(find_checkpoint("."), "train/lr")]
    assert len(rates) == read_curve(find_checkpoint("."), "val/rsum")[-1][0] == steps
    assert rates[-1] < 0.3 * rates[0]


def test_fixed_temperature_is_constant(run_cli, tiny):
    run_cli(*tiny, "--model.learn_temperature=false", "--model.temperature=0.2")
    assert [value for _, value in read_curve(find_checkpoint("."), "train/temperature")] == pytest.approx([0.2] * 22)


def test_run_stopped_by_max_time_is_validated(run_cli, tiny):
    run_cli(*tiny, "--trainer.max_steps=100000", "--trainer.max_time=00:00:00:01")
    best, last = (Checkpoint.read(find_checkpoint(".", name)).step for name in ("best", "last"))
    assert best == last < 100000


def test_profiler_prints_report(run_cli, tiny, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    run_cli(*tiny, "--trainer.max_steps=1", "--trainer.profiler=simple")
    assert "Profiler Report" in caplog.text


def test_early_stopping_ends_the_run(run_cli):
    run_cli("fit", "--model.lr=0", "--early_stopping=2", "--validations=100", "--pictures=false")
    assert Checkpoint.read(find_checkpoint(".")).step == 9


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--data.source=/no/such/folder"], "no data at /no/such/folder"),
        (["--config=nothing.yaml"], "no config at nothing.yaml"),
        (["--model.learning_rate=1"], "learning_rate"),
        (["--data.batch_size=many"], "batch_size"),
        (["--data.batch_size=1"], "at least 2"),
        (["--model.text.heads=5"], "multiple of --model.text.heads, which is 5"),
        (["--data.image_size=30"], "multiple of"),
        (["--data.augment.flip=true"], "captions false"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--trainer.accumulate_grad_batches=2"], "micro_batch_size"),
        (["--trainer.max_steps=-1"], "total number of steps"),
        (["--trainer.val_check_interval=4", "--trainer.check_val_every_n_epoch=1"], "an epoch's 3 steps"),
        (
            [
                "--trainer.val_check_interval=3",
                "--trainer.check_val_every_n_epoch=1",
                "--trainer.limit_train_batches=2",
            ],
            "val_check_interval is 3, longer than an epoch's 2 steps",
        ),
        (["--model.embed_dim=100000000000"], "not enough memory"),
        (["--model.text.context_length=1000000000"], "--model.text.context_length"),
        (["--data.image_size=100000"], "--data.image_size"),
    ],
)
def test_invalid_option_gives_short_error_and_no_run(run_failing, args, cause):
    message = run_failing("fit", *args)
    assert cause in message
    assert len(message.splitlines()) < 8
    assert not Path("lightning_logs").exists()


def test_help_and_inference_skip_heavy_imports(shapes_model):
    script = f"""
import sys, clipmini.cli, clipmini.cli.arguments
clipmini.cli.arguments.build_parser().format_help()
assert "torch" not in sys.modules
clipmini.load({os.fspath(shapes_model)!r}).encode_texts(["red"])
print(sorted({{"lightning", "torchmetrics", "datasets", "matplotlib", "transformers"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_out_of_memory_error_names_options(run_failing, monkeypatch):
    monkeypatch.setattr(ClipModule, "compute_loss", lambda *_: torch.empty(1 << 50))
    assert "not enough memory. Lower --data.batch_size" in run_failing("fit").splitlines()[-1]


def test_figure_error_is_logged_after_checkpoint_is_saved(run_cli, tiny, monkeypatch):
    def fail(*_):
        raise TypeError(f"saved at {Checkpoint.read(find_checkpoint('.')).step}")

    monkeypatch.setattr(figures, "draw_overview", fail)
    assert "could not be drawn, which does not affect the run: saved at 22" in run_cli(*tiny, "--pictures=true").err


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS allows only UTF-8 names")
def test_latin_1_file_names_are_supported(run_cli, tiny, image_directory):
    for index, image in enumerate(sorted(image_directory.glob("*.png"))):
        directory = Path("albums", os.fsdecode(["café", "thé"][index % 2].encode("latin-1")))
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, directory)
    output = run_cli(*tiny, "--data.source=albums", "--data.caption_template=a {}", "--pictures=true")
    assert "could not be drawn" not in output.err
    assert "albums/caf\\udce9/" in run_cli("classify", "--ckpt_path=last", "--images=albums").out


def test_chance_level_result_is_reported(run_cli, shapes_run):
    output = run_cli("fit", "--model.lr=0", "--trainer.max_steps=2", "--pictures=false").out
    assert "no better than chance" in output
    assert "Best checkpoint" not in output
    assert "no better than chance" in run_cli("test", "--ckpt_path=best").out
    assert "no better than chance" not in shapes_run[1].stdout


def test_additional_logger_is_used_with_tensorboard(run_cli, tiny):
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "tables"}}
    run_cli(*tiny, f"--trainer.logger={json.dumps(logger)}")
    assert len(read_curve(find_checkpoint("."), "train/loss")) == 22
    assert "train/loss" in next(Path("tables").rglob("metrics.csv")).read_text()


def test_learning_rate_finder_result_is_used_and_stored(run_cli, run_interrupted, tiny, monkeypatch):
    monkeypatch.setattr(_LRFinder, "suggestion", lambda *_, **__: 0.0125)
    finder = {"class_path": "lightning.pytorch.callbacks.LearningRateFinder", "init_args": {"num_training_steps": 2}}
    run_cli(*tiny, "--model.lr=0.0125", "--trainer.default_root_dir=straight")
    run_interrupted(9, *tiny, f"--trainer.callbacks={json.dumps([finder])}")
    monkeypatch.setattr(_LRFinder, "suggestion", None)
    run_cli("fit", "--ckpt_path=last", f"--trainer.callbacks={json.dumps([finder])}")
    assert_same_run(".", "straight")
    assert "lr: 0.0125" in (find_checkpoint(".").parents[1] / "config.yaml").read_text()


def test_best_checkpoint_may_precede_last(run_cli, tiny, monkeypatch):
    totals, scores = iter([1.0, 3.0, 2.0]), Retrieval.compute_metrics
    monkeypatch.setattr(Retrieval, "compute_metrics", lambda *args: scores(*args) | {"rsum": next(totals)})
    checkpoint_callback = {"class_path": "lightning.pytorch.callbacks.ModelCheckpoint"}
    checkpoint_callback["init_args"] = {
        "dirpath": "each",
        "filename": "{step}",
        "every_n_train_steps": 8,
        "save_top_k": -1,
    }
    assert "(step 16 of 22)" in run_cli(*tiny, f"--trainer.callbacks={json.dumps([checkpoint_callback])}").out
    assert_same_checkpoint(find_checkpoint(".", "best"), "each/step=16.ckpt")


def test_inherited_matplotlib_backend_is_ignored(tiny):
    environment = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    command = [sys.executable, "-m", "clipmini", *map(str, tiny), "--trainer.max_steps=1", "--pictures=true"]
    subprocess.run(command, env=environment, check=True)
    assert read_events(find_checkpoint(".")).Tags()["images"]


def test_thread_count_is_stored_and_restored(run_cli, tiny, monkeypatch):
    seen = []
    monkeypatch.setattr(ClipModule, "on_train_batch_start", lambda *_: seen.append(torch.get_num_threads()))
    run_cli(*tiny, "--threads=2", "--trainer.max_steps=1")
    run_cli("fit", "--ckpt_path=last", "--trainer.max_steps=2")
    assert (seen, torch.get_num_threads()) == ([2, 2], 1)


def test_openmp_spin_defaults_respect_environment(run_cli, monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("KMP_BLOCKTIME", "77")
    run_cli("runs")
    assert (os.environ["GOMP_SPINCOUNT"], os.environ["KMP_BLOCKTIME"]) == ("10000", "77")
