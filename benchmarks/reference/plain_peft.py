"""LoRA on both towers of SigLIP 2 with peft and transformers, as a plain loop, for a table of class labels.

    python plain_peft.py TABLE [--steps 300] [--evaluate_every 100]

The table has `image`, `label` and `split`. Each evaluation prints the test accuracy and the training seconds so far.
"""

import argparse
import csv
import json
import random
import time
from itertools import batched
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageOps
from transformers import AutoModel, AutoProcessor

BATCH_SIZE, LEARNING_RATE, MIN_CROP_SIDE = 16, 5e-4, 0.77


def augment_image(image: Image.Image) -> Image.Image:
    width, height = (round(side * random.uniform(MIN_CROP_SIDE, 1)) for side in image.size)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    image = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def main(table: Path, model_name: str, steps: int, evaluate_every: int) -> None:
    random.seed(0)
    torch.manual_seed(0)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    classes = sorted({row["label"] for row in rows})
    train_rows, test_rows = ([row for row in rows if row["split"] == split] for split in ("train", "test"))
    processor = AutoProcessor.from_pretrained(model_name)
    config = LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj"])
    model = get_peft_model(AutoModel.from_pretrained(model_name), config)
    prompts = [f"a photo of {name}".lower() for name in classes]
    input_ids = processor.tokenizer(prompts, padding="max_length", max_length=64, return_tensors="pt")["input_ids"]

    def encode_batch(batch: list[dict[str, str]], augment: bool) -> tuple[torch.Tensor, torch.Tensor]:
        images = [Image.open(table.parent / row["image"]).convert("RGB") for row in batch]
        inputs = processor.image_processor(list(map(augment_image, images)) if augment else images, return_tensors="pt")
        embeddings = F.normalize(model.get_image_features(**inputs).pooler_output)
        return embeddings, torch.tensor([classes.index(row["label"]) for row in batch])

    def encode_classes() -> torch.Tensor:
        return F.normalize(model.get_text_features(input_ids=input_ids).pooler_output)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    scheduler, seconds = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), 0.0
    for step in range(1, steps + 1):
        start_time = time.perf_counter()
        images, labels = encode_batch(random.sample(train_rows, BATCH_SIZE), augment=True)
        F.cross_entropy(model.logit_scale.exp() * images @ encode_classes().T, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        seconds += time.perf_counter() - start_time
        if step % evaluate_every == 0 or step == steps:
            with torch.no_grad():
                texts = encode_classes()
                batches = (encode_batch(list(batch), False) for batch in batched(test_rows, BATCH_SIZE, strict=False))
                correct_count = sum(int(((images @ texts.T).argmax(1) == labels).sum()) for images, labels in batches)
            print(
                json.dumps({"step": step, "train_s": round(seconds), "accuracy": correct_count / len(test_rows)}),
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--model_name", default="google/siglip2-base-patch16-224")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--evaluate_every", type=int, default=100)
    main(**vars(parser.parse_args()))
