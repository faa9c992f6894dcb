"""Following the machine code of a file, on either processor. `processors` has what differs between them."""
