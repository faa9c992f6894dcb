#!/bin/bash
# Installs this checkout as PREFIX/bin/ebpf-trace, with its environment in PREFIX/lib/ebpf-trace; or removes both.
# Usage: install.sh install|uninstall PREFIX [WHEELS]. With a folder of wheels, it installs those and needs no network.
set -euo pipefail
umask 022

action=$1
prefix=$(realpath --canonicalize-missing --no-symlinks "$2")
home=$prefix/lib/ebpf-trace
command=$prefix/bin/ebpf-trace
checkout=$(realpath "$(dirname "$0")/..")

fail() {
    echo "$1" >&2
    exit 1
}

writable() { [[ -w $1 ]] || { [[ ! -e $1 ]] && writable "$(dirname "$1")"; }; }

[[ $prefix != *[[:space:]]* ]] || fail "PREFIX may not hold a space, as it goes into a #! line."
[[ ! -e $home || -e $home/pyvenv.cfg ]] || fail "$home is not an installation of ebpf-trace. Move it away first."

as_owner() {
    if writable "$home" && writable "$prefix/lib" && writable "$prefix/bin"; then
        "$@"
    else
        sudo sh -c 'umask 022 && exec "$@"' sh "$@"
    fi
}

if [[ $action == uninstall ]]; then
    as_owner rm -rf "$command" "$home"
    # Root's cache. An installation in a user's own folder is removed without sudo, so that leaves it.
    as_owner rm -rf /var/cache/ebpf-trace /run/ebpf-trace/cache 2>/dev/null || true
    exit
fi

python=$("$checkout/scripts/python.sh")
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
export PIP_DISABLE_PIP_VERSION_CHECK=1

# Fetch and build as the caller, whose pip settings sudo would drop, and before an earlier installation is touched.
"$python" -I -m venv "$stage/venv"
wheels=${3:-$stage/wheels}
[[ ${3:-} ]] || "$stage/venv/bin/python" -I -m pip --quiet wheel --wheel-dir "$wheels" "$checkout"
cat >"$stage/ebpf-trace" <<LAUNCHER
#!$home/bin/python -I
# -I: this runs as root, so neither PYTHONPATH nor the current folder may supply its modules.
import sys

from ebpf_trace.cli.main import main

sys.exit(main())
LAUNCHER

as_owner "$python" -I -m venv --clear --without-pip "$home"
as_owner "$stage/venv/bin/python" -I -B -m pip --quiet --isolated --no-cache-dir --python "$home/bin/python" \
    install --no-index "$wheels"/*.whl
as_owner install -D --mode 755 "$stage/ebpf-trace" "$command"
echo "Installed $command"
