"""One reader per source format. `source.read_source` selects among them."""
