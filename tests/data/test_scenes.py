import io

import numpy as np
import pytest
import torch
from helpers import find_checkpoint, load_splits, read_curve
from PIL import Image

import clipmini
from clipmini.data.readers import scenes
from clipmini.data.readers.scenes import SceneObject
from clipmini.model.tower import TextTower


@pytest.mark.parametrize(("relation", "axis"), [("left of", 1), ("above", 0)])
def test_scene_matches_caption(relation, axis):
    drawn = scenes.draw_scene(
        SceneObject("small", "red", "star"), relation, SceneObject("large", "blue", "square"), "a seed"
    )
    pixels = np.asarray(Image.open(io.BytesIO(drawn)))
    red, blue = (np.nonzero(pixels[..., channel] > 150)[axis] for channel in (0, 2))
    assert red.max() < blue.min()
    assert 0 < 3 * len(red) < len(blue)


def test_swapped_captions_reuse_the_same_words():
    assert scenes.get_swapped_captions("a small red star left of a large blue circle") == [
        "a large blue circle left of a small red star",
        "a small blue star left of a large red circle",
        "a large red star left of a small blue circle",
    ]
    assert len(scenes.get_swapped_captions("a small red star above a small blue circle")) == 2


def test_evaluation_combinations_are_absent_from_training():
    def combinations(split):
        return {frozenset({tuple(words[2:4]), tuple(words[-2:])}) for words in map(str.split, split.captions)}

    train, val, test = map(combinations, load_splits("shapes_scenes").list_distinct())
    assert val and test and not train & (val | test)


def test_swap_accuracy_matches_loaded_model(run_cli):
    run_cli("fit", "--data.source=shapes_scenes", "--trainer.max_steps=5", "--data.batch_size=16", "--pictures=false")
    model, wins = clipmini.load("last"), []
    for record in load_splits("shapes_scenes").val.records:
        [image] = model.encode_images([Image.open(io.BytesIO(record.image.read_bytes()))])
        for caption in record.captions:
            true, *false = model.encode_texts([caption, *scenes.get_swapped_captions(caption)]) @ image
            wins += [true > score for score in false]
    assert read_curve(find_checkpoint("."), "val/swap_acc")[-1][1] == pytest.approx(np.mean(wins), abs=0.01)


def test_bag_of_words_swap_accuracy_is_half():
    class BagOfWords(TextTower):
        def __init__(self, tokenizer, embed_dim):
            super().__init__(tokenizer)
            self.words = torch.nn.EmbeddingBag(len(tokenizer), embed_dim)

        def forward(self, tokens):
            return self.words(tokens)

    module, data, trainer = clipmini.recipe("shapes_scenes", {"trainer.max_steps": 3}, text_tower=BagOfWords)
    trainer.fit(module, data)
    assert module.scores["swap_acc"] == 0.5
