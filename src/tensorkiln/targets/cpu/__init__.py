"""Vector code through LLVM."""
