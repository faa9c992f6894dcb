"""Debug information, read by libdw in a confined child: source lines and stack unwinding."""
