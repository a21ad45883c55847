"""What a researcher changes from YAML: the optimizer, the scheduler, the loss, the towers, and debugging flags."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, assert_same_checkpoint, assert_same_run, find_checkpoint, read_curve
from lightning.pytorch import Trainer

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.datamodule import ClipData
from clipmini.errors import ClipminiError
from clipmini.training.module import ClipModule

CPU = "--trainer.accelerator=cpu"
SGD = ["--optimizer", "torch.optim.SGD", "--optimizer.lr", "0.1", "--optimizer.momentum=0.9"]
STEP_LR = [
    "--lr_scheduler",
    "torch.optim.lr_scheduler.StepLR",
    "--lr_scheduler.step_size=1",
    "--lr_scheduler.gamma=0.5",
]
PLATEAU = ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val/loss", "--lr_scheduler.patience=1"]
PLATEAU += ["--lr_scheduler.threshold=0.99"]  # no validation counts as an improvement
CUSTOM_CODE = """
import torch
from clipmini.model.tower import ImageTower

class MeanColor(ImageTower):
    def __init__(self, image_size: int, embed_dim: int, grid: int = 1):
        super().__init__(image_size)
        self.pool, self.head = torch.nn.AdaptiveAvgPool2d(grid), torch.nn.Linear(3 * grid**2, embed_dim)

    def forward(self, pixel_values):
        return self.head(self.pool(pixel_values).flatten(1))

def compute_offset_loss(logits, targets):
    return 100 + (logits.sigmoid() - targets).square().mean()

class Momentum(torch.optim.SGD):
    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, lr, momentum=0.9)
"""
CUSTOM_CONFIG = """
model:
  image_tower: {class_path: user_code.MeanColor, init_args: {grid: 2}}
  loss: user_code.compute_offset_loss
optimizer: {class_path: user_code.Momentum}
"""


@pytest.fixture
def custom_config():
    Path("user_code.py").write_text(CUSTOM_CODE)
    Path("mine.yaml").write_text(CUSTOM_CONFIG)
    yield "--config=mine.yaml"
    sys.modules.pop("user_code", None)


@pytest.mark.parametrize("step", [6, 8])
@pytest.mark.parametrize(
    ("options", "initial_lr"), [(SGD, 0.1), (SGD + STEP_LR, 0.1), (SGD + PLATEAU, 0.1), (STEP_LR, 0.003)]
)
def test_optimizer_and_scheduler_resume_exactly(run_cli, run_interrupted, tiny, options, initial_lr, step):
    run_cli(*tiny, *options, "--trainer.default_root_dir=straight")
    run_interrupted(step, *tiny, *options)
    run_cli("fit", "--ckpt_path=last", CPU)
    assert_same_run(".", "straight")
    rates = [rate for _, rate in read_curve(find_checkpoint("straight"), "train/lr")]
    assert rates[0] == pytest.approx(initial_lr)
    assert rates[-1] < initial_lr / 5 if options != SGD else set(rates) == {rates[0]}


@pytest.mark.parametrize("patience", [0, 1])
def test_plateau_scheduler_resumes_exactly_from_best_checkpoint(run_cli, run_interrupted, tiny, patience):
    args = [*tiny, *SGD, *PLATEAU, f"--lr_scheduler.patience={patience}"]
    run_cli(*args, "--trainer.default_root_dir=straight")
    run_interrupted(9, *args)
    run_cli("fit", "--ckpt_path=best", CPU)
    assert_same_checkpoint(find_checkpoint("."), find_checkpoint("straight"))


def test_optimizer_cannot_change_within_run(run_interrupted, run_failing, run_cli, tiny):
    run_interrupted(3, *tiny, *SGD)
    assert "--optimizer is" in run_failing("fit", "--ckpt_path=last", "--optimizer=torch.optim.Adam")
    run_cli(*tiny, *SGD, "--ckpt_path=last")
    assert "Invalid learning rate" in run_failing(*tiny, "--optimizer=SGD", "--optimizer.lr=-1")


def test_subclass_configures_optimizers():
    class AdamModule(ClipModule):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    trainer = Trainer(accelerator="cpu", max_steps=3, log_every_n_steps=1, logger=False)
    trainer.fit(module := AdamModule(), ClipData())
    assert module.last_lr == pytest.approx(0.0025)
    trainer.save_checkpoint("adam.ckpt")
    with pytest.raises(ClipminiError, match="Adam and ExponentialLR, not MuonAdamW"):
        Trainer(accelerator="cpu", max_steps=4).fit(ClipModule(), ClipData(), ckpt_path="adam.ckpt")


def test_custom_code_works_in_every_command(
    run_cli, run_failing, run_interrupted, tiny, custom_config, gallery, capsys
):
    pytest.importorskip("onnxruntime")
    run_cli(*tiny, custom_config, "--trainer.default_root_dir=straight")
    run_interrupted(5, *tiny, custom_config)
    run_cli(*shlex.split(capsys.readouterr().out.splitlines()[-1])[1:])  # the printed resume command
    assert_same_run(".", "straight")
    run_interrupted(5, *tiny, custom_config)
    assert b"user_code" not in find_checkpoint(".").read_bytes()
    commands = [
        ["fit", CPU],
        ["test", CPU],
        ["report", "--output=report"],
        ["search", "--images", gallery, "--text=red"],
        ["export", "--output=native"],
        ["export", "--output=onnx", "--format=onnx"],
    ]
    for command in commands:
        sys.modules.pop("user_code", None)
        assert "--config" in run_failing(*command, "--ckpt_path=last")
        assert "user_code" not in sys.modules
        assert run_cli(*command, "--ckpt_path=last", f"--config={TINY}", custom_config).out
    assert_same_run(".", "straight")
    assert min(loss for _, loss in read_curve(find_checkpoint("."), "val/loss")) > 100
    assert json.loads(Path("report/metrics.json").read_text())["runs"][0]["scores"]["loss"] > 100


@pytest.mark.parametrize(
    "settings",
    [
        {"model.loss": "user_code.compute_offset_loss"},
        {"model.image_tower": "user_code.MeanColor"},
        {"optimizer": {"class_path": "user_code.Momentum"}},
        {
            "lr_scheduler": {
                "class_path": "torch.optim.lr_scheduler.LambdaLR",
                "init_args": {"lr_lambda": "user_code.f"},
            }
        },
    ],
)
def test_code_named_only_by_checkpoint_is_not_imported(run_cli, run_interrupted, tiny, custom_config, settings):
    run_interrupted(3, *tiny)
    checkpoint = Checkpoint.read(path := find_checkpoint("."))
    checkpoint.contents["clipmini_run"]["settings"] |= settings
    del checkpoint.contents["hyper_parameters"]["loss"]
    checkpoint.write(path)
    run_cli("fit", "--ckpt_path=last", CPU)
    assert "user_code" not in sys.modules


def test_sigmoid_loss_solves_shapes_and_gives_independent_probabilities(run_cli, gallery):
    run_cli("fit", "--model.loss=sigmoid", "--pictures=false", CPU)
    model = clipmini.load("best")
    assert model.checkpoint.run.best["rsum"] > 5.8
    assert model.clip.logit_bias.item() != -5
    labels = ["red circle center", "blue circle center"]
    output = json.loads(run_cli("classify", "--ckpt_path=best", "--images", gallery, "--json", "--labels", *labels).out)
    totals = {Path(row["image"]).parent.name: sum(row["probabilities"].values()) for row in output["results"]}
    assert totals["green"] < 0.3 < totals["red"]
    search = ["search", "--ckpt_path=best", "--images", gallery, "--json", "--text", labels[0]]
    probabilities = [row["probability"] for row in json.loads(run_cli(*search).out)]
    assert probabilities[0] > 0.3 > probabilities[1]


def test_sigmoid_loss_resumes_exports_and_is_replaceable_in_new_run(run_cli, run_interrupted, tiny):
    args = [*tiny, "--model.loss=sigmoid", "--model.refit=true"]
    run_cli(*args, "--trainer.default_root_dir=straight")
    run_interrupted(5, *args)
    run_cli("fit", "--ckpt_path=last", CPU)
    assert_same_run(".", "straight")
    run_cli("export", "--ckpt_path=last", "--output=model")
    assert clipmini.load("model").clip.bias == clipmini.load("last").clip.bias
    for loss in ("infonce", "sigmoid"):
        run_cli("fit", "--init_from=last", f"--model.loss={loss}", "--trainer.max_steps=1", CPU)
        assert (clipmini.load("last").clip.bias is None) == (loss == "infonce")


@pytest.mark.parametrize(("limit", "period"), [(1, 1), (2, 2), (0.5, 2)])
def test_overfit_batches_repeats_the_same_batches(image_directory, limit, period):
    settings = {"data.source": image_directory, "data.batch_size": 10, "trainer.overfit_batches": limit}
    module, data, trainer = clipmini.recipe("custom", settings | {"trainer.max_steps": 4, "pictures": False})
    batches = []
    module.on_train_batch_start = lambda batch, _: batches.append(batch.images.numpy().tobytes())
    trainer.fit(module, data)
    assert batches == batches[:period] * (4 // period)
    assert len(set(batches)) == period


def test_one_batch_is_overfitted(run_cli, tiny):
    run_cli(*tiny, "--trainer.overfit_batches=1", "--trainer.max_steps=60", "--model.text.word_dropout=0")
    assert read_curve(find_checkpoint("."), "train/acc")[-1][1] == 1


@pytest.mark.parametrize(
    "option",
    ["fast_dev_run=true", "fast_dev_run=2", "limit_train_batches=2", "limit_val_batches=1", "limit_val_batches=0"],
)
def test_debugging_options_train(run_cli, tiny, option):
    run_cli(*tiny, f"--trainer.{option}")
    assert "fast_dev_run" in option or Checkpoint.read(find_checkpoint(".")).step == 22
    assert "fast_dev_run" not in option or not Path("lightning_logs").exists()


def test_runs_and_report_show_differing_settings(run_cli, tiny):
    for lr, seed, size in ((0.0, 1, 10), (0.003, 2, 12)):
        run_cli(
            *tiny, f"--model.lr={lr}", f"--seed_everything={seed}", f"--data.batch_size={size}", f"--validations={seed}"
        )
    runs = json.loads(run_cli("runs", "--json", "--sort=score").out)
    assert runs[0]["best_rsum"] > runs[1]["best_rsum"]
    assert runs[0]["settings"].keys() == {"model.lr", "seed_everything", "data.batch_size", "validations"}
    assert "model.lr 0.003" in run_cli("runs").out
    run_cli("report", "--output=report", "--ckpt_path", *Path().glob("lightning_logs/*/*/checkpoints/best.ckpt"))
    assert all("model.lr" in run["label"] for run in json.loads(Path("report/metrics.json").read_text())["runs"])
