"""From the kernel's maps to the processes of a profile."""
