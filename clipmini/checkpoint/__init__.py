"""Stored models: checkpoints, native exports, run directories, and migrations from older formats."""
