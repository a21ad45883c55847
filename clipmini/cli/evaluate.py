"""`clipmini validate`, `test` and `predict`."""

import logging
from pathlib import Path

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.cli.metric_table import format_accuracy, format_class_results, format_metrics
from clipmini.cli.terminal import print_lines
from clipmini.data.split import Split
from clipmini.devices import retain_freed_memory
from clipmini.errors import require
from clipmini.evaluation.retrieval import Retrieval
from clipmini.evaluation.splits import resolve_split_name
from clipmini.inference.embedding_files import Embeddings, require_embeddings_output, write_embeddings
from clipmini.reporting.summaries import describe_split
from clipmini.training.builder import build_run
from clipmini.training.run_config import RunConfig

log = logging.getLogger(__name__)


def run_command(config: RunConfig) -> None:
    command, args = config.command, config.args
    checkpoint = config.checkpoint or Checkpoint.from_pretrained(args.model.pretrained)
    is_trained = checkpoint.step or checkpoint.architecture.pretrained
    require(is_trained, f"{checkpoint.path} was saved before the first step. Resume it first.")
    if command == "predict":
        require_embeddings_output(Path(args.output))
    log.info(f"Using {checkpoint.describe()}.")

    retain_freed_memory()
    module, data, trainer = build_run(config)
    requested_split = "val" if command == "validate" else args.split or "test"
    data.test_split_name = resolve_split_name(data.dataset, checkpoint, requested_split)
    if command == "predict":
        trainer.predict(module, datamodule=data, return_predictions=False)
    else:
        getattr(trainer, command)(module, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return

    split, notes = data.get_split(data.test_split_name)
    log.info(describe_split(split, module.clip))
    print_lines(f"{checkpoint.path}, step {checkpoint.step}", *notes)
    if command == "predict":
        _write_predictions(module.retrieval, split, Path(args.output))
    else:
        prefix = "test" if command == "test" else "val"
        print_lines(format_metrics(module.scores, module.retrieval, prefix, split.name))
        if classification := module.classification:
            print_lines(
                "", format_class_results(classification), "", format_accuracy(module.scores, classification, prefix)
            )


def _write_predictions(retrieval: Retrieval, split: Split, output: Path) -> None:
    """Write the embeddings, which cover only a prefix of `split` under --trainer.limit_predict_batches."""
    images, texts = retrieval.images, retrieval.texts
    image_ids = [record.image.name for record in split.records[: len(images)]]
    caption_image_ids = [image_ids[index] for index in split.pairs.caption_to_image_index[: len(texts)]]
    write_embeddings(output, Embeddings(image_ids, images, split.captions[: len(texts)], caption_image_ids, texts))
    print_lines(f"Wrote {len(images):,} image and {len(texts):,} caption embeddings ({split.name}) to {output}")
