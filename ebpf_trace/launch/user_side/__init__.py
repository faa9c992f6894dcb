"""The supervisor: the command's parent, which runs as the user, starts the tracer and never loads a probe."""
