"""The running tracer, which yields profiles."""
