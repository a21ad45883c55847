"""The model, in plain PyTorch. This package uses no network or cache.

Read it in this order: tokenizer, transformer, image_towers, text_tower, clip, losses. `tower` defines the tower
interface, `config` the settings, `ops` the optimized operations, and `cca` with `stem_statistics` an optional
post-hoc projection.
"""
