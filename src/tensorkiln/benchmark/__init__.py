"""Timing an engine as trtexec does, and describing its steps."""
