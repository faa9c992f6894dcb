"""`ebpf-trace -- COMMAND`: starting a command, and tracing it from its first call.

Two processes take part. The *supervisor* is the one that the user started. It is the command's parent and needs no
privilege (`user_side`). The *tracer* runs as root and holds the command while it attaches probes (`root_side`). Neither
imports the other's code: all that they exchange is in `protocol`.
"""
