"""The accuracy of scikit-learn's logistic regression on the base model's embeddings. It needs scikit-learn.

python benchmarks/logistic_regression.py SOURCE
"""

import sys

from sklearn.linear_model import LogisticRegression

import clipmini
from clipmini.evaluation.splits import load_evaluation_dataset

BASE, PENALTIES = "google/siglip2-base-patch16-224", (1e-4, 1e-3, 1e-2, 0.1, 1)

model = clipmini.load(pretrained=BASE)
dataset = load_evaluation_dataset(model, sys.argv[1])
splits, classes = dataset.make_splits(model.checkpoint.provenance), dataset.get_classes()
train, val, test = (
    (
        model.encode_pixels(split.get_pixels(model.preprocessing), f"Encoding {split.name} images").numpy(),
        classes.build_targets(split.records).int().argmax(1).numpy(),
    )
    for split in (splits.train, splits.val, splits.test)
)
classifiers = [LogisticRegression(alpha=penalty, max_iter=2000).fit(*train) for penalty in PENALTIES]
best = max(classifiers, key=lambda classifier: classifier.score(*val))
print(f"alpha={best.alpha}: validation accuracy {best.score(*val):.1%}, test accuracy {best.score(*test):.1%}")
