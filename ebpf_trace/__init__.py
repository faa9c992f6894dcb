"""`top` for the inside of a parallel job."""

from pathlib import Path

PROBES = Path(__file__).parent / "probes"
"""The BPF sources and the catalog files."""
