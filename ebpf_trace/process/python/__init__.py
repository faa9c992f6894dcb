"""Reads the Python stacks of a live CPython process, without stopping it.

`interpreter.find` says whether a process runs Python. A `reader.PythonReader` gives each thread's frames, which pystack
parses in a confined child (`child`), and which `tearing` checks. `own_code` tells the user's frames from the
frameworks', and `merge.merged` puts them in place of the interpreter's frames in a native stack.
"""
