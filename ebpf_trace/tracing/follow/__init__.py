"""Which processes there are, and what each has mapped."""
