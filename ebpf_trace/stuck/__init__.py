"""Where each rank of a running job is, and whether it moves: from its stacks, with no BPF."""
