"""The plain ways to use a pretrained model through transformers: the times to beat.

    python plain_transformers.py search MODEL DIRECTORY  encodes a directory's images, and ranks them for one text
    python plain_transformers.py finetune MODEL TABLE    trains every weight on a table's training split

`finetune` prints the validation recall sum, and the seconds that had passed when training ended. Both run in
float32 unless given --bfloat16.
"""

import argparse
import csv
import json
import random
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from flickr8k import compute_metrics
from PIL import Image
from transformers import AutoModel, AutoProcessor

BATCH, LEARNING_RATE = 32, 5e-6


class ReferenceModel:
    def __init__(self, name: str) -> None:
        self.model, self.processor = AutoModel.from_pretrained(name), AutoProcessor.from_pretrained(name)

    def encode_images(self, paths: list[Path]) -> torch.Tensor:
        inputs = self.processor(images=[Image.open(path).convert("RGB") for path in paths], return_tensors="pt")
        return F.normalize(self.model.get_image_features(**inputs).pooler_output.float())

    def encode_texts(self, texts: list[str]) -> torch.Tensor:
        options = {"padding": "max_length", "max_length": 64, "truncation": True, "return_tensors": "pt"}
        tokens = self.processor.tokenizer([text.lower() for text in texts], **options)["input_ids"]
        return F.normalize(self.model.get_text_features(input_ids=tokens).pooler_output.float())


def split_batches(items: list) -> list[list]:
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]


@torch.no_grad()
def search(name: str, directory: Path) -> None:
    model, paths = ReferenceModel(name), sorted(directory.glob("*.jpg"))
    embeddings = torch.cat([model.encode_images(batch) for batch in split_batches(paths)])
    print(paths[(embeddings @ model.encode_texts(["a dog in snow"])[0]).argmax()])


def finetune(name: str, table: Path, epochs: int, time_steps: int | None) -> None:
    start_time = time.perf_counter()
    random.seed(0)
    splits: dict[str, dict[Path, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(table.read_text().splitlines()):
        splits[row["split"]][Path(row["image"])].append(row["caption"])
    train, val, model = splits["train"], splits["val"], ReferenceModel(name)

    steps = [batch for _ in range(epochs) for batch in split_batches(random.sample(list(train), len(train)))]
    optimizer = torch.optim.AdamW(model.model.parameters(), LEARNING_RATE, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 3, 1 - step / len(steps)))
    for done, paths in enumerate(steps):
        if done == 1:
            warmup_end_time = time.perf_counter()
        if time_steps and done == 1 + time_steps:
            print(json.dumps({"steps": len(steps), "s_per_step": (time.perf_counter() - warmup_end_time) / time_steps}))
            return
        texts = model.encode_texts([random.choice(train[path]) for path in paths])
        logits = model.model.logit_scale.exp() * model.encode_images(paths) @ texts.T
        labels = torch.arange(len(paths))
        optimizer.zero_grad()
        ((F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start_time

    with torch.no_grad():
        images = torch.cat([model.encode_images(batch) for batch in split_batches(list(val))])
        texts = torch.cat(
            [
                model.encode_texts(batch)
                for batch in split_batches([text for image_captions in val.values() for text in image_captions])
            ]
        )
    with torch.autocast("cpu", enabled=False):
        print(
            json.dumps({"steps": len(steps), "train_s": round(seconds), "rsum": compute_metrics(images, texts)["rsum"]})
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["search", "finetune"])
    parser.add_argument("model")
    parser.add_argument("path", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--time_steps", type=int, help="only time this many training steps, after one to warm up")
    args = parser.parse_args()
    with torch.autocast("cpu", torch.bfloat16, enabled=args.bfloat16, cache_enabled=False):
        if args.job == "search":
            search(args.model, args.path)
        else:
            finetune(args.model, args.path, args.epochs, args.time_steps)
