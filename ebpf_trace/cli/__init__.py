"""The command line. Each command has a module of its name, which parses options and calls the other packages."""

COMMANDS = {
    "stuck": "Show where each rank of a hung job is.",
    "serve": "Export every job on this node to Prometheus.",
    "top": "Show a job on all its nodes, as Prometheus sees it.",
    "report": "Merge saved profiles into text, JSON, CSV, HTML, TAU files or folded stacks.",
    "diff": "Show what changed between two runs.",
    "list": "Show what would be traced, and where.",
    "include": "Print the folder of our region markers for C, C++, Fortran and Python.",
    "doctor": "Check the kernel, privileges and BCC.",
    "demo": "Trace a small job in which one rank is slow.",
}
