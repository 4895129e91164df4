"""From a kernel to candidate tactics to machine code."""
