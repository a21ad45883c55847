"""The programs and commands in the docs are run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, write_class_directories
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint

import clipmini
from clipmini.config import recipes
from clipmini.data.datamodule import ClipData
from clipmini.errors import ClipminiError
from clipmini.training.module import ClipModule


def read_code_blocks(page, language):
    actual = re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    assert actual
    return actual


@pytest.mark.parametrize("page", ["README.md", "docs/using-a-model.md"])
def test_python_examples_run(page, run_cli, shapes_model, gallery):
    shutil.copy(shapes_model, "best.ckpt")
    shutil.copy("gallery/red/circle.png", "photo.png")
    shutil.copytree(gallery, "photos")
    run_cli("embed", "--ckpt_path=best.ckpt", "--images=photos", "--output=photos.npz")
    for program in read_code_blocks(page, "python"):  # each in a new process
        output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
        assert output.startswith("['photos/red/circle.png'") if "faiss" in program else output


def test_readme_commands_run(run_cli, image_directory, encoders, monkeypatch):
    """The recipes are limited to three steps, and local data and a tiny model replace the downloads."""
    shutil.copytree(image_directory, "photos")
    Path("google").mkdir()
    Path("google/siglip2-base-patch16-224").symlink_to(encoders["siglip"])
    Path("jxie").mkdir()
    Path("jxie/flickr8k").symlink_to(image_directory)
    recipe_directory = shutil.copytree(REPOSITORY / "configs", Path("configs").absolute())
    for recipe in recipe_directory.iterdir():
        recipe.write_text(re.sub(r"max_steps: \d+", "max_steps: 3", recipe.read_text()))
    monkeypatch.setattr(recipes, "RECIPE_DIRECTORY", recipe_directory)
    monkeypatch.setattr("gradio.Blocks.block_thread", lambda page: page.close())

    lines = "".join(read_code_blocks("README.md", "sh")).splitlines()
    commands = [shlex.split(line.removeprefix("./run "), comments=True) for line in lines]
    assert {program for program, *_ in commands} == {"clipmini", "pytest", "tensorboard", "pip"}
    output = "".join(run_cli(*args).out for program, *args in commands if program == "clipmini")
    for expected_text in (
        "report.html",
        "swap_acc",
        "finished at step 3",
        "test/rsum",
        "Did training help?",
        "my-model",
        "Open",
    ):
        assert expected_text in output


def test_links_resolve():
    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for name, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], (page, heading)


def test_custom_components_train_resume_and_are_required_to_load():
    seed_everything(0)
    names = {}
    exec("\n".join(read_code_blocks("docs/your-own-code.md", "python")), names)
    custom, settings = names["custom"], names["settings"]
    assert names["trainer"].callback_metrics["val/i2t_r5"] > 0.8
    assert not any(name in Path("mine.ckpt").read_bytes() for name in (b"SmallResNet", b"BagOfWords", b"triplet"))
    with pytest.raises(ClipminiError, match="a custom image_tower and text_tower"):
        clipmini.load("mine.ckpt")

    def train(start=None, **parts):
        module, checkpoint_callback = (
            ClipModule(**settings, **parts),
            ModelCheckpoint("each", "{step}", every_n_train_steps=2, save_top_k=-1),
        )
        Trainer(accelerator="cpu", max_steps=5, callbacks=[checkpoint_callback]).fit(
            module, ClipData(), ckpt_path=start
        )
        return module.state_dict()

    torch.testing.assert_close(train(**custom), train("each/step=2.ckpt", **custom), rtol=0, atol=0)
    with pytest.raises(ClipminiError, match="a custom loss"):
        train("each/step=2.ckpt", **custom | {"loss": None})


def test_notebook_runs_and_draws_figures():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbclient.execute(nbformat.read(REPOSITORY / "examples/shapes.ipynb", as_version=4))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert int(re.search(r"Recall sum: (\d+)", str(outputs))[1]) > 500


def run_shell_block(run_cli, block):
    """Run each command of `block`, and return their outputs. Redirections are dropped."""
    lines = block.replace("\\\n", "").splitlines()
    return [run_cli(*shlex.split(line.partition(" > ")[0], comments=True)[1:]).out for line in lines]


def test_experiment_and_photo_library_examples_run(run_cli, gallery):
    [experiments] = [block for block in read_code_blocks("docs/training.md", "sh") if "overfit" in block]
    table = run_shell_block(run_cli, experiments)[-1]
    assert all(text in table for text in ("model.loss sigmoid", "optimizer SGD", "trainer.overfit_batches 1"))
    shutil.copytree(gallery, "photos")
    shutil.copy("photos/red/circle.png", "photos/copy.png")
    [library] = [block for block in read_code_blocks("docs/using-a-model.md", "sh") if "duplicates" in block]
    hits, groups = run_shell_block(run_cli, library)
    assert all(Path(line).is_file() for line in hits.splitlines())
    assert "photos/copy.png\nphotos/red/circle.png\n" in groups


def test_custom_code_config_example_runs(run_cli):
    definitions = [
        block
        for block in read_code_blocks("docs/your-own-code.md", "python")
        if re.search("^(class|def) ", block, re.MULTILINE)
    ]
    Path("my_code.py").write_text("\n".join(definitions))
    Path("mine.yaml").write_text(*read_code_blocks("docs/your-own-code.md", "yaml"))
    _, test_output, export_output = run_shell_block(run_cli, *read_code_blocks("docs/your-own-code.md", "sh"))
    assert "test/rsum" in test_output
    assert "Wrote my-model" in export_output


def test_fine_tuning_walkthrough_runs(run_cli, encoders, gallery):
    write_class_directories("classes", ["red", "blue"], 40)
    shutil.copytree("gallery/red", "new-photos")
    Path("google").mkdir()
    Path("google/siglip2-base-patch16-224").symlink_to(encoders["siglip"])
    *_, classification = run_shell_block(run_cli, read_code_blocks("docs/fine-tuning.md", "sh")[0])
    assert re.search(r"new-photos/circle.png +(red|blue)", classification)
