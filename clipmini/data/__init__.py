"""From a source to batches: readers, records, dataset, splitting, batches and loaders.

`datamodule.ClipData` is the entry point. This package does not depend on the model.
"""
