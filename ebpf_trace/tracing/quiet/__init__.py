"""Notices the processes that have stopped making progress, and has `stuck`'s code look at them."""
