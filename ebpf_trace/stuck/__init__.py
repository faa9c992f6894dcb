"""Finds where each rank of a running job is, and whether it moves on. It uses looks at stacks, and no BPF."""
