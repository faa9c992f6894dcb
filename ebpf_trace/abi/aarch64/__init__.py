"""Reading getters' aarch64 code."""
