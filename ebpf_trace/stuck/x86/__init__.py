"""Recovering a blocked call's arguments from x86-64 instructions."""
