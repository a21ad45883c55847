"""Draws docs/images/scenes.png: held-out scenes, with the cosine of the true caption and of each swapped one.

python benchmarks/draw_scenes.py CHECKPOINT
"""

import sys

import clipmini
from clipmini.data.readers.scenes import get_swapped_captions
from clipmini.evaluation.splits import load_evaluation_dataset
from clipmini.reporting import figures

SCENES, ROW_HEIGHT = 3, 116

model = clipmini.load(sys.argv[1])
split = load_evaluation_dataset(model, None).make_splits(model.checkpoint.provenance).val
canvas = figures.Canvas(560, SCENES * ROW_HEIGHT, "The same words in another order describe another scene")
for row, record in enumerate(split.records[:SCENES]):
    captions = [record.captions[0], *get_swapped_captions(record.captions[0])]
    cosines = model.encode_texts(captions) @ model.encode_images([split.picture(row)])[0]
    canvas.draw_image(0, row * ROW_HEIGHT, split.picture(row))
    for line, (caption, cosine) in enumerate(zip(captions, cosines, strict=True)):
        style = figures.INCORRECT_STYLE if line else figures.CORRECT_STYLE
        canvas.draw_text(120, row * ROW_HEIGHT + 14 + 24 * line, f"{cosine:+.2f}  {caption}", **style)
canvas.figure.savefig("docs/images/scenes.png")
