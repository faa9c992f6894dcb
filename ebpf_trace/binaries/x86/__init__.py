"""x86-64 machine code: instructions, jumps and control flow."""
