"""Parsing the files that processes map, in child processes that have no privileges."""
