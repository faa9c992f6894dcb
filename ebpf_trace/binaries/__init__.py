"""ELF files: symbols, probe sites, source lines and unwinding."""
