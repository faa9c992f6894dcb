"""The only package that knows BPF. It compiles and loads programs, attaches them, and reads their maps."""
