#!/bin/bash
# Installs what a cluster's node needs besides the command: the systemd unit, and Slurm's prolog and epilog.
# It starts and enables nothing. Usage, as root: install.sh install|uninstall PREFIX
set -euo pipefail
umask 022

action=$1
prefix=$(realpath --canonicalize-missing --no-symlinks "$2")
unit=$prefix/lib/systemd/system/ebpf-trace.service
hooks=$prefix/libexec/ebpf-trace
share=$prefix/share/ebpf-trace
config=/etc/ebpf-trace/serve.toml
cd "$(dirname "$0")"

if [[ $prefix != /usr && $prefix != /usr/local ]]; then
    echo "PREFIX must be /usr or /usr/local on a node: systemd and the prolog look nowhere else." >&2
    exit 1
fi

if [[ $action == uninstall ]]; then
    [[ ! -d /run/systemd/system || ! -e $unit ]] || systemctl --quiet disable --now ebpf-trace
    rm -rf "$unit" "$hooks" "$share"
else
    install -D --mode 644 systemd/ebpf-trace.service "$unit"
    install -D --mode 644 --target-directory "$share" systemd/sys-admin.conf systemd/gpu.conf
    install -D --mode 755 --target-directory "$hooks" slurm/prolog slurm/epilog
    [[ -e $config ]] || install -D --mode 644 systemd/serve.toml "$config"
    echo "Installed $unit, $config and $hooks/{prolog,epilog}"
fi
[[ ! -d /run/systemd/system ]] || systemctl daemon-reload
