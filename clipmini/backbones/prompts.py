"""Regularization prompts: generic captions whose embeddings fine-tuning keeps close to the base model's."""

import random

SUBJECTS = (
    *("a man", "a woman", "two children", "an old couple", "a baby", "a crowd", "a girl in a red coat"),
    *("three friends", "a black dog", "a cat", "horses", "a small bird", "a cyclist", "a cook", "a boy with a ball"),
    "some workers",
)
ACTIONS = (
    *("running", "sitting", "jumping high", "eating", "looking at the camera", "sleeping", "playing", "climbing"),
    *("walking away", "carrying a bag", "swimming", "waiting", "dancing", "standing"),
)
OBJECTS = (
    *("a blue car", "a wooden table", "flowers", "a plate of pasta", "a laptop", "a tall building", "a sailing boat"),
    *("shoes", "a birthday cake", "a bridge", "a handwritten note", "a guitar", "a train", "a green circle", "a tree"),
    *("fireworks", "a map", "a cup of coffee", "a sofa", "an aeroplane", "a sunset", "a shop sign", "fruit", "a toy"),
)
LOCATIONS = (
    *("on the beach", "in the snow", "in a kitchen", "on a busy street", "in a field", "at night", "by a lake"),
    *("in the mountains", "at a party", "in an office", "in the rain", "against a white wall", "in a forest"),
)


def generate_regularization_prompts() -> list[str]:
    """Return a fixed list of 128 prompts: scenes, objects in locations, and bare names."""
    choose = random.Random(0).choice
    scenes = [f"{subject} {choose(ACTIONS)} {choose(LOCATIONS)}" for subject in SUBJECTS * 4]
    objects = [f"{name} {choose(LOCATIONS)}" for name in OBJECTS]
    names = [choose(("{}", "a photo of {}")).format(name) for name in (*SUBJECTS, *OBJECTS)]
    return [*scenes, *objects, *names]
