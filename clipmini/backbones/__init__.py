"""Pretrained models: downloading and verifying their files, running their frozen layers, and caching the features."""
