"""Recovering a blocked call's arguments from aarch64 instructions."""
