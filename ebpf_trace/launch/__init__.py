"""Starting a command: privileges, and holding it while probes attach."""
