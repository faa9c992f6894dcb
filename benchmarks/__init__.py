"""The speed and memory targets, measured on the real command. docs/performance.md has the method."""
