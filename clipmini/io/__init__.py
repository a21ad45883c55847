"""Image and text decoding, atomic writes, Hub downloads, and the cache."""
