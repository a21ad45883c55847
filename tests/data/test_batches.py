import itertools
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import find_checkpoint, load_splits, write_captioned_shapes, write_table

from clipmini import devices
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.augmentation import Augmentation
from clipmini.data.batches import ModelInputs, Step, TrainBatches
from clipmini.data.datamodule import ClipData
from clipmini.data.loaders import DeviceBatches, PrefetchedBatches
from clipmini.data.readers.shapes import draw_shape
from clipmini.data.resampling import resize_by_matrices, resize_crops
from clipmini.data.transforms import Transforms
from clipmini.errors import ClipminiError
from clipmini.io import image_cache


def test_shapes_are_243_distinct_images_with_20_percent_validation():
    splits = load_splits("shapes")
    train, held_out = splits["train"], splits["val"]
    assert (len(train), len(held_out)) == (194, 49)
    assert len({*train.hashes, *held_out.hashes}) == len({*train.captions, *held_out.captions}) == 243
    split = train if "red circle top-left" in train.captions else held_out
    pixels = split.picture(split.captions.index("red circle top-left"))
    assert pixels[6, 6].tolist() == [230, 30, 30]
    assert pixels[:11, :11].sum() == pixels.sum()


def test_file_in_train_and_test_splits_raises():
    write_captioned_shapes(Path())
    shutil.copy("000.png", "copy.png")
    rows = [(f"{n:03}.png", f"photo {n}", "train" if n < 50 else "Validation") for n in range(60)]
    write_table("t.csv", [("image", "caption", "split"), *rows, ("copy.png", "x", "test")])
    with pytest.raises(ClipminiError, match=r"000.png \(train\) = copy.png \(test\)"):
        load_splits("t.csv")


def test_invalid_samples_are_all_listed_and_skipped_on_request(run_cli, run_failing, tiny):
    table = write_captioned_shapes(Path("mine")) / "captions.csv"
    Path("mine/000.png").unlink()
    Path("mine/001.png").write_bytes(Path("mine/001.png").read_bytes()[:100])
    Path("mine/002.png").write_text("not a picture")
    table.write_text(table.read_text() + "003.png, \n,lost\n")
    expected = ["line 2: 000.png: No such", "line 3: 001.png: image file is truncated", "line 5: 002.png: not an image"]
    expected += ["line 122: 003.png has an empty caption", "line 123: no image"]
    args = [*tiny, "--data.source=mine", "--trainer.max_steps=1"]
    for message in (run_failing(*args), run_cli(*args, "--data.skip_bad=true").err):
        assert [problem for problem in expected if problem not in message] == []


def test_dataset_smaller_than_batch_trains_and_tiny_one_raises(run_cli, run_failing, tiny):
    few = write_captioned_shapes(Path("few"), 8)
    assert f"{len(load_splits(few).train)} images a step" in run_cli(*tiny, f"--data.source={few}").err
    assert "too few" in run_failing(*tiny, f"--data.source={write_captioned_shapes(Path('fewer'), 4)}")


def test_vocabulary_uses_only_training_captions(run_cli, tiny):
    write_captioned_shapes(Path())
    rows = [(f"{n:03}.png", *(("犬 dog", "train") if n < 50 else ("zebra", "val"))) for n in range(60)]
    write_table("t.csv", [("image", "caption", "split"), *rows])
    assert "100.0% of words unknown" in run_cli(*tiny, "--data.source=t.csv", "--trainer.max_steps=1").err
    assert Checkpoint.read(find_checkpoint(".")).contents["clipmini"]["model"]["vocabulary"] == ["dog", "犬"]


def build_batches(image_directory, **changes):
    """Return a split and its batches, in which each text is its caption's index."""
    split = load_splits(image_directory).train
    inputs = ModelInputs(split.pixels, torch.arange(len(split.captions)))
    options = {
        "batch_size": 8,
        "captions_per_image": 1,
        "flatten_captions": False,
        "augment": Augmentation(),
        "seed": 0,
    }
    return split, TrainBatches(inputs, split.pairs, **options | changes)


@pytest.mark.parametrize("flatten", [False, True])
def test_epoch_samples_each_image_or_pair_once(image_directory, flatten):
    split, loader = build_batches(image_directory, flatten_captions=flatten, batch_size=2)
    epoch = [loader[Step(step, 1000)] for step in range(loader.steps_per_epoch)]
    rows = torch.cat([batch.texts for batch in epoch]).numpy()
    assert (
        len(set(rows if flatten else split.pairs.caption_to_image_index[rows]))
        == len(split.captions if flatten else split) // 2 * 2
    )
    assert np.array_equal(
        torch.cat([batch.images for batch in epoch]), split.pixels[split.pairs.caption_to_image_index[rows]]
    )
    assert not torch.equal(epoch[0].texts, loader[Step(loader.steps_per_epoch, 1000)].texts)


def test_captions_are_sampled_without_replacement(image_directory):
    split, loader = build_batches(image_directory, captions_per_image=2, batch_size=40)
    for first, second in loader[Step(0, 1)].texts.view(-1, 2).tolist():
        assert split.pairs.caption_to_image_index[first] == split.pairs.caption_to_image_index[second]
        assert (first != second) == (split.pairs.caption_counts[split.pairs.caption_to_image_index[first]] > 1)


def test_mixup_interpolates_with_preceding_image(image_directory):
    plain, blended = (
        build_batches(image_directory, augment=Augmentation(mixup=probability))[1][Step(0, 1)] for probability in (0, 1)
    )
    assert 0 < blended.mixup_lambda < 0.5
    expected = (1 - blended.mixup_lambda) * plain.images + blended.mixup_lambda * plain.images.roll(1, 0)
    torch.testing.assert_close(blended.images, expected, atol=1e-3, rtol=0)


def test_resize_and_pad_translates_without_cropping():
    pixels = torch.zeros(200, 40, 40, 3, dtype=torch.uint8)
    for rows, columns in itertools.product([slice(2, 6), slice(34, 38)], repeat=2):
        pixels[:, rows, columns] = 255  # a mark near each corner
    transforms = Augmentation(shrink=0.25).sample_transforms(np.random.default_rng(0).random((200, 7)), 0, 0, 40)
    mask = transforms.apply(pixels)[..., 0] > 128
    assert mask.shape == (200, 40, 40)
    assert mask.view(200, 2, 20, 2, 20).any(4).any(2).all()  # each quarter still has its mark
    tops = mask.any(2).int().argmax(1)
    assert tops.min() <= 2 and 9 <= tops.max() <= 12


def test_shards_concatenate_to_global_batch(image_directory):
    augment = Augmentation(flip=True, min_crop=0.3, shrink=0.2, jitter=0.2, mixup=1, resolutions=[0.5])
    whole = build_batches(image_directory, augment=augment)[1][Step(3, 9)]
    shards = [
        build_batches(image_directory, augment=augment, rank=rank, world_size=2)[1][Step(3, 9)] for rank in (0, 1)
    ]
    assert whole.images.shape == (8, 16, 16, 3)
    assert torch.equal(torch.cat([shard.images for shard in shards]), whole.images)
    assert torch.equal(torch.cat([shard.texts for shard in shards]), whole.texts)


@pytest.mark.parametrize(("shrink", "resolution"), [(0, 1), (0, 0.3), (0.6, 0.7)])
def test_accelerator_resizing_equals_the_cpu_kernel(shrink, resolution):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(256, size=(50, 40, 40, 3), dtype=np.uint8))
    augment = Augmentation(min_crop=0.1, shrink=shrink, resolutions=[resolution])
    crops = augment.sample_transforms(rng.random((50, 7)), 0, 0, 40).crops
    torch.testing.assert_close(resize_by_matrices(pixels, crops), resize_crops(pixels, crops), atol=2, rtol=0)


def test_quarter_turns_and_flips_apply_per_image():
    pixels = torch.arange(8 * 4 * 4).view(8, 4, 4, 1)
    transforms = Transforms(None, torch.arange(8) % 4, torch.arange(8) >= 4, None, 0)
    turned = [image.rot90(index % 4) for index, image in enumerate(pixels)]
    assert torch.equal(transforms.apply(pixels), torch.stack([*turned[:4], *(image.flip(1) for image in turned[4:])]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.accelerator)])
def test_device_batches_equal_cpu_batches(image_directory, monkeypatch, device):
    augment = Augmentation(flip=True, rotate=True, min_crop=0.3, shrink=0.2, jitter=0.2, mixup=1, resolutions=[0.5])
    _, batches = build_batches(image_directory, augment=augment, rank=1, world_size=2)
    expected = batches[Step(3, 9)]
    monkeypatch.setattr(devices, "is_asynchronous", lambda _: True)
    actual = DeviceBatches(batches, devices.select_device(device), lambda texts: texts)[Step(3, 9)]
    torch.testing.assert_close(actual.images.cpu(), expected.images, atol=2.5, rtol=0)
    torch.testing.assert_close(actual[1:], expected[1:], atol=0, rtol=0, check_device=False)


def test_decode_errors_are_not_cached(monkeypatch):
    def fail_to_decode(*_):
        raise OSError("no decoder")

    monkeypatch.setenv("CLIPMINI_CACHE", "cache")
    write_captioned_shapes(Path("mine"))
    with monkeypatch.context() as patch, pytest.raises(ClipminiError, match="60 bad entries"):
        patch.setattr(image_cache, "load_image", fail_to_decode)
        load_splits("mine")
    assert sum(map(len, load_splits("mine").list_distinct())) == 60


def test_loader_without_trainer_yields_pixels_and_captions():
    loader = ClipData(batch_size=8).train_dataloader()
    batch = next(iter(loader))
    assert type(loader) is torch.utils.data.DataLoader
    assert batch.images.shape == (8, 32, 32, 3)
    assert np.array_equal(batch.images[0], draw_shape(*batch.texts[0].split()))


def test_next_batch_is_prefetched(image_directory):
    _, batches = build_batches(image_directory)
    prefetched = PrefetchedBatches(batches)
    prefetched[Step(4, 9)]
    next_batch = prefetched.futures[Step(5, 9)].result()
    assert prefetched[Step(5, 9)] is next_batch
    assert torch.equal(next_batch.images, batches[Step(5, 9)].images)


def test_batches_are_picklable(image_directory):
    _, batches = build_batches(image_directory)
    assert torch.equal(pickle.loads(pickle.dumps(batches))[Step(1, 9)].images, batches[Step(1, 9)].images)
