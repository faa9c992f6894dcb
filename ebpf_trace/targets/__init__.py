"""Selects the processes to trace, and follows them as they fork, exec, map files and exit."""
