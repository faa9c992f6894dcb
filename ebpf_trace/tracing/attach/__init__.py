"""Which probes each process has."""
