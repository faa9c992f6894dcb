"""What passes between a supervisor and the tracer: how the tracer is started, and the messages after that."""
