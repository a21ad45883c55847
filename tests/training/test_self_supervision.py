import pytest
import torch
from helpers import TINY, assert_same_run, find_checkpoint, read_curve

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.config.resolve import resolve_config
from clipmini.model.clip import run_tower
from clipmini.training.self_supervision import compute_self_supervised_loss, sample_crops

SELF_SUPERVISION = "--model.self_supervision=0.3"


@pytest.mark.parametrize(("min_size", "expected_size"), [(1, 18), (32, 32)])
def test_crops_jitter_each_channel_and_leave_the_images_unchanged(min_size, expected_size):
    images = torch.full((50, 32, 32, 3), 127.5)
    crops = sample_crops(images, min_size)
    assert crops.shape == (50, expected_size, expected_size, 3)
    assert 20 < (crops - 127.5).abs().max() <= 25
    assert not crops[..., 0].equal(crops[..., 1])
    assert (images == 127.5).all()


def test_loss_is_weighted_and_does_not_update_batch_norm_statistics(run_cli, tiny):
    losses, statistics = [], []
    for weight in (0, 1, 2):
        options = [f"--model.self_supervision={weight}", f"--trainer.default_root_dir={weight}"]
        run_cli(*tiny, *options, "--trainer.max_steps=1", "--trainer.log_every_n_steps=1")
        path = find_checkpoint(str(weight))
        losses.append(read_curve(path, "train/loss")[0][1])
        statistics.append({name: tensor for name, tensor in Checkpoint.read(path).weights.items() if "running" in name})
    assert losses[1] - losses[0] > 0.1
    assert losses[2] - losses[1] == pytest.approx(losses[1] - losses[0], rel=1e-4)
    assert statistics[0]
    torch.testing.assert_close(statistics[2], statistics[0], atol=0, rtol=0)


def test_loss_leaves_most_dimensions_free(run_cli, tiny):
    run_cli(*tiny, "--trainer.max_steps=1")
    clip = clipmini.load("last").clip
    images, embeddings = 255 * torch.rand(4, 32, 32, 3), torch.randn(4, clip.embed_dim, requires_grad=True)
    compute_self_supervised_loss(clip, images, torch.arange(4), embeddings, run_tower).backward()
    assert embeddings.grad.any(0).sum() == clip.embed_dim // 4


def test_resume_is_exact_with_micro_batches(run_cli, run_interrupted, tiny):
    args = [*tiny, SELF_SUPERVISION, "--trainer.max_steps=6", "--model.micro_batch_size=4"]
    run_cli(*args, "--trainer.default_root_dir=straight")
    run_interrupted(3, *args)
    run_cli("fit", "--config", TINY, "--ckpt_path=last")
    assert_same_run(".", "straight")


def test_run_that_predates_the_loss_resumes_without_it(run_cli, image_directory):
    options = ["--trainer.max_steps=1", "--data.image_size=16", "--model.self_supervision=0"]
    run_cli("fit", f"--data.source={image_directory}", *options)
    old = Checkpoint.read(find_checkpoint("."))
    del old.contents["hyper_parameters"]["self_supervision"]
    old.contents["clipmini_run"]["version"] = "0.3.0"
    for section in ("recipe", "settings"):
        old.contents["clipmini_run"].get(section, {}).pop("model.self_supervision", None)
    old.write(old.path)
    assert resolve_config("fit", ["--config=custom", "--ckpt_path=last"]).args.model.self_supervision == 0


def test_pretrained_image_tower_is_refused(run_failing, tiny):
    message = run_failing(*tiny, SELF_SUPERVISION, "--model.image.pretrained=some/model")
    assert "--model.self_supervision is 0.3, but must be 0" in message
