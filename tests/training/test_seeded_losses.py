"""A refactoring must reproduce each recipe's seeded losses. Update seeded_losses.json only when a recipe changes."""

import json
from pathlib import Path

import pytest
from helpers import RECIPES, find_checkpoint, get_recipe_args, make_noise_image, read_curve, write_table

TESTS = Path(__file__).parents[1]
STORED_MODELS = {
    "image": TESTS / "format_1/frozen/image_encoder",
    "text": TESTS / "format_1/frozen/text_encoder",
    "siglip": TESTS / "format_2/finetune/export/base_model",
}
COLORS, OBJECTS = ("red", "green", "blue"), ("circle", "square", "triangle", "circle at the top")


@pytest.mark.parametrize("recipe", RECIPES)
def test_seeded_losses_are_unchanged(run_cli, recipe):
    rows = []
    for index in range(40):
        make_noise_image(index).save(name := f"{index:03}.png")
        color, noun, split = COLORS[index % 3], OBJECTS[index % 4], "train" if index < 32 else "val"
        rows += [(name, caption, split) for caption in (f"a {color} {noun}", f"{noun} in {color}")]
    table = write_table("t.csv", [("image", "caption", "split"), *rows])
    options = ["--trainer.max_steps=6", "--data.batch_size=8", "--trainer.log_every_n_steps=1", "--pictures=false"]
    options += ["--trainer.accelerator=cpu", "--trainer.precision=32-true", "--threads=1"]
    run_cli("fit", *get_recipe_args(recipe, table, STORED_MODELS), *options)

    expected = json.loads(Path(__file__).with_name("seeded_losses.json").read_text())[recipe]
    actual = [loss for _, loss in read_curve(find_checkpoint("."), "train/loss")]
    assert actual[0] == pytest.approx(expected[0], abs=2e-3)
    assert actual == pytest.approx(expected, abs=0.05)  # Muon uses bfloat16 on some CPUs
