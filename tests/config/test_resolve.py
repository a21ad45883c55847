"""Resolution of each command's run, source and recipe."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import find_checkpoint, write_captioned_shapes

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.runs import lock_run
from clipmini.config.resolve import resolve_config


def test_aliases_prefer_given_source_and_log_the_run(run_cli, tiny, image_directory, gallery):
    other = write_captioned_shapes(Path("other").absolute(), 30)
    run_cli(*tiny, "--trainer.max_steps=2")
    run_cli(*tiny, "--trainer.max_steps=3", "--data.source=other")
    for command in (["test"], ["report", "--output=out"], ["search", "--images", gallery, "--text=red"]):
        assert (
            f"version_1/checkpoints/best.ckpt at step 3, trained on {other}"
            in run_cli(*command, "--ckpt_path=best").err
        )
        chosen = run_cli(*command, "--ckpt_path=best", f"--data.source={image_directory}/captions.csv").err
        assert f"version_0/checkpoints/best.ckpt at step 2, trained on {image_directory}" in chosen
    assert (
        "version_0"
        in run_cli("fit", "--ckpt_path=last", f"--data.source={image_directory}", "--trainer.max_steps=4").err
    )
    assert clipmini.load("best").checkpoint.source == str(other)


def test_runs_lists_each_state(run_cli, run_interrupted, tiny, image_directory):
    assert json.loads(run_cli("runs", "--json").out) == []
    run_cli(*tiny, "--trainer.max_steps=2")
    run_cli(*tiny, "--model.lr=0", "--model.image.stem=[]", "--early_stopping=1")
    run_interrupted(3, *tiny)
    actual = json.loads(run_cli("runs", "--json").out)
    assert [(run["steps"], run["planned_steps"], run["state"]) for run in actual] == [
        (2, 2, "finished"),
        (16, 22, "stopped early"),
        (3, 22, "stopped"),
    ]
    assert (actual[0]["recipe"], actual[0]["data"], actual[2]["best_rsum"]) == ("tiny", str(image_directory), None)
    assert actual[0]["best_rsum"] > 0
    lock = lock_run(find_checkpoint(".").parents[1])
    assert run_cli("runs").out.splitlines()[-1].split()[:6] == [
        "tiny/version_2",
        str(image_directory),
        "3",
        "of",
        "22",
        "training",
    ]
    lock.release()


@pytest.mark.parametrize("recipe", [[], ["--config=custom"]])
def test_init_from_defaults_to_checkpoint_source(run_cli, tiny, image_directory, recipe):
    run_cli(*tiny, "--trainer.max_steps=1", "--data.caption_column=caption")
    config = resolve_config("fit", [*recipe, "--init_from=last"])
    assert (config.args.data.source, config.args.data.caption_column) == (str(image_directory), "caption")
    assert config.name == ("custom" if recipe else "tiny")


def test_config_without_architecture_uses_default_recipe(image_directory):
    Path("mine.yaml").write_text(f"data: {{source: {image_directory}}}\ntrainer: {{max_steps: 5}}")
    from_file = resolve_config("fit", ["--config=mine.yaml"])
    assert (
        from_file.dump_yaml()
        == resolve_config("fit", [f"--data.source={image_directory}", "--trainer.max_steps=5"]).dump_yaml()
    )
    assert (from_file.name, from_file.args.model.image.stem) == ("mine", [64, 128])


def test_caption_template_applies_only_to_training_source(run_cli, tiny, image_directory):
    for index, image in enumerate(sorted(image_directory.glob("*.png"))):
        Path("classes", ["red", "blue"][index % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, Path("classes", ["red", "blue"][index % 2]))
    run_cli(*tiny, "--data.source=classes", "--data.caption_template=a {}")
    before = run_cli("test", "--ckpt_path=last").out
    Path("classes").rename("moved")
    assert run_cli("test", "--ckpt_path=last", "--data.source=moved").out == before

    shutil.copytree(image_directory, "sidecars/2026", ignore=shutil.ignore_patterns("*.csv"))
    for image in Path("sidecars/2026").iterdir():
        image.with_suffix(".txt").write_text(f"red thing {image.stem}")
    for source in (image_directory, "sidecars"):
        assert (
            resolve_config("test", ["--ckpt_path=last", f"--data.source={source}"]).args.data.caption_template is None
        )
        run_cli("report", "--ckpt_path=last", f"--data.source={source}", "--output=out")
        assert json.loads(Path("out/metrics.json").read_text())["runs"][0]["captions"] > 2


def test_run_resumes_after_builtin_recipe_changes(run_cli, image_directory):
    run_cli(
        "fit",
        f"--data.source={image_directory}",
        "--trainer.max_steps=1",
        "--data.image_size=16",
        "--data.augment.min_crop=0.4",
    )
    old = Checkpoint.read(find_checkpoint("."))
    old.contents["clipmini_run"] |= {"version": None, "recipe": old.run.recipe | {"data.augment.min_crop": 0.4}}
    old.write(old.path)
    assert resolve_config("fit", ["--config=custom", "--ckpt_path=last"]).args.data.augment.min_crop == 0.4


def test_default_recipe_does_not_crop_or_flip(image_directory):
    augment = resolve_config("fit", [f"--data.source={image_directory}"]).args.data.augment
    assert (augment.min_crop, augment.flip) == (1, False)


@pytest.mark.parametrize("name", ["model.lr", "data.augment.jitter", "trainer.max_steps", "validations"])
def test_null_value_error_names_the_option(run_failing, name):
    Path("blank.yaml").write_text(f"{name}:")
    assert f"--{name} needs a value" in run_failing("fit", "--config=blank.yaml")


def test_empty_yaml_group_is_ignored():
    Path("bare.yaml").write_text("model:\n  # lr: 1\ndata:\n  augment:\n")
    assert resolve_config("fit", ["--config=bare.yaml"]).args.model == resolve_config("fit", []).args.model


def test_source_path_may_contain_emoji(run_cli, tiny, image_directory):
    run_cli(*tiny, f"--data.source={shutil.copytree(image_directory, 'photos 🐶')}", "--trainer.max_steps=1")
    run_cli("fit", "--ckpt_path=last", "--trainer.max_steps=2")
    assert "step 2" in run_cli("test", "--ckpt_path=last").out


def test_last_does_not_report_a_run_on_other_data_as_finished(run_cli, run_failing, tiny, image_directory):
    run_cli(*tiny, "--trainer.max_steps=1")
    other = write_captioned_shapes(Path("other"), 30)
    assert f"trained on {image_directory}, not on other" in run_failing(
        "fit", "--ckpt_path=last", f"--data.source={other}"
    )
    assert (
        "finished at"
        in run_cli("fit", "--ckpt_path=last", f"--data.source={shutil.copytree(image_directory, 'moved')}").out
    )


def test_best_names_a_comparable_run_with_a_higher_score(run_cli):
    for step_count in (30, 1):
        run_cli("fit", f"--trainer.max_steps={step_count}", "--pictures=false")
    assert "version_0/checkpoints/best.ckpt" in run_cli("validate", "--ckpt_path=best").err
    run_cli("fit", "--trainer.max_steps=60", "--pictures=false")
    assert "Another run" not in run_cli("validate", "--ckpt_path=best").err


def test_tilde_in_paths_is_expanded(run_cli, tiny, image_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    run_cli(*tiny, "--trainer.max_steps=1", "--trainer.default_root_dir=~/runs")
    run_cli("predict", "--ckpt_path=last", "--trainer.default_root_dir=~/runs", "--output=~/predict.npz")
    run_cli("embed", "--ckpt_path", find_checkpoint("home/runs"), "--images", image_directory, "--output=~/embed.npz")
    assert sorted(path.name for path in Path("home").iterdir()) == ["embed.npz", "predict.npz", "runs"]
