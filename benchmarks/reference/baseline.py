"""The plain way to train the published Flickr8k baseline: the speed and quality to beat.

Published: 128 px, both towers 192 wide, 4 deep, 4 heads, batch 64, 20 epochs, one random caption
per image per epoch, warm-up then cosine. Not published, so chosen here: 16 px patches, 32 tokens,
AdamW at 3e-4 with weight decay 0.05, 100 warm-up steps, horizontal flips.

    python baseline.py --root path/to/flickr8k [--steps 1860]

Prints one JSON line per epoch and a last one with test metrics and training pairs per second.
"""

import argparse
import json
import math
import random
import re
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from flickr8k import compute_metrics, read_split
from PIL import Image
from torch import nn

SIZE, PATCH, WIDTH, CONTEXT, BATCH = 128, 16, 192, 32, 64
PAD, UNKNOWN, END = 0, 1, 2


class Tower(nn.Module):
    def __init__(self, length: int, causal: bool) -> None:
        super().__init__()
        self.position = nn.Parameter(0.02 * torch.randn(length, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.mask = nn.Transformer.generate_square_subsequent_mask(length) if causal else None
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, x: torch.Tensor, pool_at: torch.Tensor | int) -> torch.Tensor:
        x = x + self.position
        for block in self.blocks:
            x = block(x, self.mask, is_causal=self.mask is not None)
        return F.normalize(self.head(x[torch.arange(len(x)), pool_at]), dim=-1)


class Baseline(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.cls = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.words = nn.Embedding(words, WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)
        self.vision, self.text = Tower((SIZE // PATCH) ** 2 + 1, False), Tower(CONTEXT, True)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def encode_images(self, pixels: torch.Tensor) -> torch.Tensor:
        x = self.patches(pixels).flatten(2).mT
        return self.vision(torch.cat([self.cls.expand(len(x), -1, -1), x], 1), 0)

    def encode_texts(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.text(self.words(tokens), (tokens == END).int().argmax(1))


def split_words(caption: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", caption.lower())


def load_images(paths: list[Path]) -> torch.Tensor:
    arrays = [np.asarray(Image.open(p).convert("RGB").resize((SIZE, SIZE))) for p in paths]
    return torch.from_numpy(np.stack(arrays)).to(torch.get_default_device()).permute(0, 3, 1, 2) / 127.5 - 1


def tokenize(captions: list[str], vocabulary: dict[str, int]) -> torch.Tensor:
    rows = [[vocabulary.get(w, UNKNOWN) for w in split_words(c)][: CONTEXT - 1] + [END] for c in captions]
    return torch.tensor([row + [PAD] * (CONTEXT - len(row)) for row in rows])


@torch.no_grad()
def evaluate(model: Baseline, root: Path, split: str, vocabulary: dict[str, int]) -> dict[str, float]:
    paths, captions = read_split(root, split)
    tokens = tokenize([c for image_captions in captions for c in image_captions], vocabulary)
    images = torch.cat([model.encode_images(x) for x in load_images(paths).split(BATCH)])
    texts = torch.cat([model.encode_texts(t) for t in tokens.split(BATCH)])
    with torch.device("cpu"):
        return compute_metrics(images.cpu(), texts.cpu())


def main(root: Path, steps: int, seed: int, device: str) -> None:
    if device != "cpu":
        torch.set_default_device(device)
    random.seed(seed)
    torch.manual_seed(seed)
    paths, captions = read_split(root, "train")
    words = sorted({w for image_captions in captions for c in image_captions for w in split_words(c)})
    vocabulary = {word: index + 3 for index, word in enumerate(words)}
    model = Baseline(len(vocabulary) + 3)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda s: min((s + 1) / 100, (1 + math.cos(math.pi * s / steps)) / 2)
    )
    step, seconds, labels = 0, 0.0, torch.arange(BATCH)
    while step < steps:
        order = torch.randperm(len(paths))[: len(paths) // BATCH * BATCH]
        started = time.perf_counter()
        for batch in order.view(-1, BATCH)[: steps - step].tolist():
            pixels = load_images([paths[i] for i in batch])
            pixels = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, pixels.flip(3), pixels)
            tokens = tokenize([random.choice(captions[i]) for i in batch], vocabulary)
            scale = model.log_scale.clamp(max=math.log(100)).exp()
            logits = scale * model.encode_images(pixels) @ model.encode_texts(tokens).T
            loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            step += 1
        loss.item()  # waits for an accelerator
        seconds += time.perf_counter() - started
        val = evaluate(model, root, "val", vocabulary)
        print(json.dumps({"step": step, "train_s": round(seconds), "val": val}), flush=True)
    test = evaluate(model, root, "test", vocabulary)
    print(json.dumps({"pairs_per_s": round(steps * BATCH / seconds, 1), "test": test}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1860)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    main(**vars(parser.parse_args()))
