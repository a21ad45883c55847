from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, assert_same_run, find_checkpoint, write_captioned_shapes, write_table
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from PIL import Image
from torch.utils.data import DataLoader

import clipmini
from clipmini.data.datamodule import ClipData
from clipmini.errors import ClipminiError
from clipmini.model.config import ImageTowerConfig
from clipmini.training.module import ClipModule

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def test_stock_trainer_fits_resumes_and_tests(run_cli, image_directory):
    seed_everything(1)
    module, checkpoint_callback = ClipModule(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = Trainer(max_epochs=3, callbacks=[checkpoint_callback], **QUIET)
    trainer.fit(module, datamodule=ClipData())
    [scores] = trainer.test(module, datamodule=ClipData(), verbose=False)

    seed_everything(2)
    again = ClipModule()
    Trainer(max_epochs=3, enable_checkpointing=False, **QUIET).fit(again, ClipData(), ckpt_path="saved/epoch=0.ckpt")
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)

    loaded = ClipModule.load_from_checkpoint(checkpoint_callback.best_model_path)
    Trainer(**QUIET).test(loaded, datamodule=ClipData(str(image_directory)), verbose=False)
    assert (
        loaded.architecture
        == module.architecture
        == clipmini.load(checkpoint_callback.best_model_path).checkpoint.architecture
    )
    assert (
        f"test/rsum {scores['test/rsum']:.4f}"
        in run_cli("test", "--ckpt_path", checkpoint_callback.best_model_path).out
    )


def test_stock_trainer_excludes_trained_images_from_evaluation():
    write_captioned_shapes(Path("grown"), 120)
    rows = [(f"grown/{n:03}.png", f"number {n}", "train" if n < 60 else "val") for n in range(64)]
    module, data = ClipModule(), ClipData(write_table("first.csv", [("image", "caption", "split"), *rows]))
    trainer = Trainer(max_steps=1, enable_checkpointing=False, **QUIET)
    trainer.fit(module, data)
    trainer.save_checkpoint("saved.ckpt")
    seen = set(data.splits.train.hashes)
    grown = ClipData("grown")
    for model, path in (
        (module, None),
        (ClipModule(), "saved.ckpt"),
        (ClipModule.load_from_checkpoint("saved.ckpt"), None),
    ):
        Trainer(**QUIET).test(model, grown, ckpt_path=path, verbose=False)
        assert not seen & {*grown.splits.val.hashes, *grown.splits.test.hashes}
    assert seen & set(ClipData("grown").splits.test.hashes + ClipData("grown").splits.val.hashes)


def test_data_module_loads_from_checkpoint(run_cli, tiny, image_directory):
    run_cli(*tiny)
    data = ClipData.load_from_checkpoint(find_checkpoint("."))
    assert (data.hparams["source"], data.augment.min_crop) == (str(image_directory), 0.5)
    assert set(data.splits.train.hashes) == clipmini.load("last").checkpoint.provenance.train_hashes


def test_architecture_mismatch_raises(shapes_model):
    module = ClipModule.load_from_checkpoint(shapes_model)
    other = ClipModule(image=ImageTowerConfig(**module.hparams["image"] | {"heads": 2}), text=module.text_config)
    with pytest.raises(ClipminiError, match=r"image\.heads"):
        Trainer(**QUIET).test(other, ClipData(), ckpt_path=shapes_model)


def test_tuner_learning_rate_is_used():
    seed_everything(0)
    module, data = ClipModule(), ClipData(batch_size=16)
    trainer = Trainer(max_steps=4, enable_checkpointing=False, **QUIET)
    used = []
    module.on_before_optimizer_step = lambda optimizer: used.append(optimizer.param_groups[0]["lr"])
    finder = Tuner(trainer).lr_find(module, datamodule=data, min_lr=1e-5, num_training=25, early_stop_threshold=None)
    assert used == pytest.approx(finder.results["lr"])
    trainer.fit(module, data)
    assert (len(used), max(used[25:])) == (29, pytest.approx(finder.suggestion()))


def test_tuner_scales_batch_size():
    module, data = ClipModule(), ClipData()
    trainer = Trainer(max_steps=2, enable_checkpointing=False, **QUIET)
    size = Tuner(trainer).scale_batch_size(module, datamodule=data, init_val=32, steps_per_trial=1)
    sizes = []
    module.on_train_batch_start = lambda batch, _: sizes.append(len(batch.images))
    trainer.fit(module, data)
    assert data.batch_size == size >= 194
    assert sizes == [194, 194]


@pytest.mark.parametrize(
    ("form", "collate"),
    [(np.array, None), (lambda x: torch.tensor(x).permute(2, 0, 1) / 255, None), (Image.fromarray, list)],
    ids=["arrays", "tensors", "pillow"],
)
def test_custom_dataloader_trains_evaluates_and_loads(form, collate):
    split = ClipData().splits.train
    pairs = [(form(split.picture(row)), split.captions[row]) for row in range(17)]  # the last batch has one pair
    seed_everything(0)
    module = ClipModule(image=ImageTowerConfig(pooling="max", depth=1), lr=0.003)
    trainer = Trainer(max_epochs=40, check_val_every_n_epoch=40, **QUIET)
    trainer.fit(
        module, DataLoader(pairs, 16, shuffle=True, collate_fn=collate), DataLoader(pairs, 5, collate_fn=collate)
    )
    model = clipmini.load(trainer.checkpoint_callback.best_model_path)
    similarity = model.encode_images([image for image, _ in pairs]) @ model.encode_texts(split.captions[:17]).T
    accuracy = (similarity.argmax(1) == torch.arange(17)).float().mean().item()
    assert module.scores["i2t_r1"] == pytest.approx(accuracy)
    assert accuracy > 0.8


def test_python_recipe_matches_cli(run_cli, tiny, image_directory):
    run_cli(*tiny, "--trainer.default_root_dir=command")
    module, data, trainer = clipmini.recipe(TINY, {"data.source": image_directory})
    trainer.fit(module, data)
    assert_same_run(".", "command")
    assert trainer.test(module, data, verbose=False)[0]["test/rsum"] > 0
