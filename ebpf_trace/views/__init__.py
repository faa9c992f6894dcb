"""The renderings of a profile: text, the live view, HTML, CSV, TAU and Prometheus metrics."""
