#!/bin/bash
# Prints the path of a Python 3.11+ that can make a virtual environment, installing one if need be. PYTHON overrides.
# The system's comes first: one under a home folder is out of other users' reach, and no place for root to run code from.
set -euo pipefail

recent() { "$1" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }
need() { "$(dirname "$0")/packages.sh" <(printf '%s\n' "$@") >&2; }

if [[ ${PYTHON:-} ]]; then
    candidates=("$PYTHON")
else
    if command -v apt-get >/dev/null; then
        need python3 python3-venv
        # Ubuntu 22.04's python3 is 3.10, and it has 3.11 as a package of its own.
        recent /usr/bin/python3 || need 'python3.11-venv | python3.12-venv | python3.13-venv' || true
    fi
    candidates=(/usr/bin/python3 /usr/bin/python3.[1-9][0-9] python3)
fi
for python in "${candidates[@]}"; do
    if recent "$python" && "$python" -I -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null; then
        exit
    fi
done
echo "Found no Python 3.11 or later with the venv module (tried ${candidates[*]})." >&2
echo "Install one, and name it: make PYTHON=/path/to/python3" >&2
exit 1
