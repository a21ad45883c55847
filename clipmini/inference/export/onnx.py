"""The ONNX export: one graph per tower, from uint8 pixels or token ids to unit embeddings."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from clipmini.errors import ClipminiError, import_extra
from clipmini.factory import get_backbones
from clipmini.inference.encoder import Encoder
from clipmini.inference.export.verification import Examples, ReloadedModel
from clipmini.model.clip import CLIP, TowerRunner


class TowerGraph(nn.Module):
    """One tower with its preprocessing and normalization. `encode` is a method of `clip`."""

    def __init__(self, clip: CLIP, encode: Callable[[Tensor, TowerRunner], Tensor]) -> None:
        super().__init__()
        self.clip, self.encode = clip, encode

    def forward(self, inputs: Tensor) -> Tensor:
        return self.encode(inputs, lambda tower, x: tower.forward_for_export(x))


def export_onnx(model: Encoder, directory: Path, examples: Examples) -> ReloadedModel:
    clip, pixels = model.clip, torch.from_numpy(examples.pixels)
    for backbone in get_backbones(clip).values():
        backbone.merge_adapters()
    image_graph, text_graph = TowerGraph(clip, clip.encode_images), TowerGraph(clip, clip.encode_texts)
    run_images = _write_graph(image_graph, "pixels", pixels, ["batch"], directory / "image.onnx")
    run_texts = _write_graph(text_graph, "tokens", examples.tokens, ["batch", "length"], directory / "text.onnx")
    arrays: dict[str, Any] = {name: np.asarray(values) for name, values in examples._asdict().items()}
    np.savez_compressed(directory / "examples.npz", **arrays)
    model.tokenizer.save_pretrained(directory if model.checkpoint.architecture.vocabulary else directory / "tokenizer")

    def encode_texts(texts: list[str]) -> Tensor:
        """Trim the padding, so that the graph sees other lengths."""
        input_ids, attention_mask = model.tokenizer.encode_batch(texts)
        return run_texts(input_ids[:, : attention_mask.sum(1).max() + 1].long().numpy())

    return ReloadedModel(run_images, encode_texts)


def _write_graph(
    graph: TowerGraph, input_name: str, example: Tensor, dynamic_axes: list[str], path: Path
) -> Callable[[Any], Tensor]:
    """Write `graph` with its leading axes dynamic, and return a function that runs the file in ONNX Runtime."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    import_extra("onnxscript", "onnx")
    passes = import_extra("onnx_ir.passes.common", "onnx")
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program: Any = torch.onnx.export(
                graph.eval(),
                (example,),
                input_names=[input_name],
                output_names=["embeddings"],
                dynamic_shapes=[dict.fromkeys(range(len(dynamic_axes)), torch.export.Dim.DYNAMIC)],
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__).strip().partition("\n")[0]
            raise ClipminiError(f"PyTorch cannot export this model to {path.name}: {cause}") from error
    passes.ClearMetadataAndDocStringPass()(program.model)  # removes stack traces, which contain local paths
    shape = program.model.graph.inputs[0].shape
    program.rename_axes({shape[axis]: name for axis, name in enumerate(dynamic_axes)})
    program.save(path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: torch.from_numpy(session.run(None, {input_name: inputs})[0])
