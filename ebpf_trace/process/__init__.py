"""One live process: its address space and mapped files, its source lines and stacks, its owner, launcher and rank."""
