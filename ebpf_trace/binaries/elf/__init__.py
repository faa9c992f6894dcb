"""ELF files: their symbols and segments, and what those say about the program."""
