"""The tracer's part in starting a command: it runs as root, and holds the command while probes attach."""
