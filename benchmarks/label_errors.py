"""Plants wrong labels in a labeled source's training split, and counts how many the report's ranking finds.

python benchmarks/label_errors.py SOURCE
"""

import sys

import torch
import torch.nn.functional as F

import clipmini
from clipmini.evaluation.classification import rank_label_errors
from clipmini.evaluation.splits import load_evaluation_dataset

BASE, ERROR_RATE, SEED_COUNT = "google/siglip2-base-patch16-224", 0.05, 5

model = clipmini.load(pretrained=BASE)
dataset = load_evaluation_dataset(model, sys.argv[1])
split, classes = dataset.make_splits(model.checkpoint.provenance).train, dataset.get_classes()
embeddings = model.encode_pixels(split.get_pixels(model.preprocessing), "Encoding images")
true_labels, class_count = classes.build_targets(split.records).int().argmax(1), len(classes.names)
error_count = round(ERROR_RATE * len(split))

for seed in range(SEED_COUNT):
    torch.manual_seed(seed)
    labels, planted = true_labels.clone(), torch.randperm(len(split))[:error_count]
    labels[planted] = (labels[planted] + torch.randint(1, class_count, (error_count,))) % class_count
    suspects, _ = rank_label_errors(embeddings, F.one_hot(labels, class_count).bool())
    is_planted = torch.isin(suspects, planted)
    print(
        f"seed {seed}: {error_count} of {len(split):,} labels are wrong. The first {error_count} suspects have "
        f"{is_planted[:error_count].sum()} of them, and all {len(suspects)} have {is_planted.sum()}."
    )
