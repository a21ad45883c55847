"""Validation recall and encoding speed, with and without the approximations of a search gallery.

python benchmarks/search_recall.py CHECKPOINT
"""

import sys
import time

import torch

import clipmini
from clipmini.evaluation.retrieval import Retrieval
from clipmini.evaluation.splits import load_evaluation_dataset

for precision in ("float32", "fast"):
    model = clipmini.load(sys.argv[1], precision=precision)
    split = load_evaluation_dataset(model, None).make_splits(model.checkpoint.provenance).val
    pixels, pairs = split.pixels[range(len(split))], split.eval_pairs
    start_time = time.perf_counter()
    images = model.encode_pixels(pixels, for_search=True)
    seconds = time.perf_counter() - start_time
    texts, caption_to_image_index = (
        model.encode_captions(split.captions),
        torch.from_numpy(pairs.caption_to_image_index),
    )
    scores = Retrieval(images, texts, caption_to_image_index, pairs.image_ids, pairs.caption_ids).compute_metrics(
        model.clip.scale.cpu()
    )
    print(f"{precision}: recall sum {100 * scores['rsum']:.1f}, {len(split) / seconds:.0f} images a second")
