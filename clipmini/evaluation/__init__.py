"""Retrieval and classification metrics, the split that each command evaluates, and the zero-shot baseline."""
