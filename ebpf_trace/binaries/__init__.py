"""What can be learnt from a program or library file alone: symbols, probe points, source lines and unwind tables."""
