"""The only package that knows BPF. It compiles and loads programs, attaches them, and reads their maps."""

# Importing these declares the records, which every compilation must check whoever asks for it.
from ebpf_trace.kernel import reader_records, records

__all__ = ["reader_records", "records"]
