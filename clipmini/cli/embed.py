"""`clipmini embed`."""

from pathlib import Path
from typing import Any

import torch

from clipmini.cli.model_loading import load_model
from clipmini.cli.terminal import print_lines
from clipmini.data.readers.tables import read_captions
from clipmini.errors import require
from clipmini.inference.embedding_files import Embeddings, require_embeddings_output, write_embeddings
from clipmini.inference.search import embed_captions, embed_directory


def run_command(output: Path, images: Path | None = None, captions: Path | None = None, **model_options: Any) -> None:
    require(images or captions, "Give --images a directory, or --captions a file, or both.")
    require(
        output.suffix.lower() in (".npz", ".parquet"), f"--output is {output}, but must be an .npz or .parquet file."
    )
    require_embeddings_output(output)
    texts = read_captions(captions) if captions else []
    require(texts or not captions, f"There are no captions in {captions}.")

    model = load_model(precision=None, **model_options)  # the precision of `clipmini.load`
    empty: Any = torch.empty(0, model.clip.embed_dim)
    paths, image_embeddings = embed_directory(model, images, for_search=False)[:2] if images else ([], empty)
    text_embeddings = embed_captions(model, texts) if texts else empty
    write_embeddings(output, Embeddings(paths, image_embeddings, texts, [""] * len(texts), text_embeddings))
    print_lines(f"Wrote {len(paths):,} image and {len(texts):,} caption embeddings to {output}")
