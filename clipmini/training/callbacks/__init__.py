"""What `clipmini fit` adds to a stock Trainer: a run directory, atomic checkpoints, progress output and figures."""
