"""Linux's system interfaces, each wrapped once: perf events, ptrace, procfs and cgroups."""
