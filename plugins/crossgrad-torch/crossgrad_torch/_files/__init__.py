"""torch's own weights files, and those that transformers writes."""
