"""Reading getters' x86-64 code."""
