"""The node exporter, and reading a job back from Prometheus."""

PORT = 10435
