"""aarch64 machine code."""
