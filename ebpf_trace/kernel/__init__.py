"""The only code that knows BPF: compile, attach and read maps."""
