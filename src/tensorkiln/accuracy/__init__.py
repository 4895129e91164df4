"""Whether an engine is right."""
