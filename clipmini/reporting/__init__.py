"""Presenting data and models: text summaries, figures, the report and the demo."""
