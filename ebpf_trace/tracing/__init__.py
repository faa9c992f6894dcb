"""The running tracer. docs/architecture.md says which thread owns what."""
