#!/bin/bash
# Installs the Debian packages that are missing, and leaves no new service running or enabled.
# Usage: packages.sh LIST_FILE...
set -euo pipefail

missing() {
    # A package counts under the names it provides too: libdw1t64 is libdw1.
    dpkg-query --show --showformat '${db:Status-Status},${Package},${Provides}\n' | awk '
        NR == FNR {
            gsub(/ \([^)]*\)| /, "")
            if (split($0, names, ",") && names[1] == "installed") for (i in names) have[names[i]]
            next
        }
        {
            gsub(/#.*|[ \t]/, "")
            for (i = split($0, names, "|"); i > 0; i--) if (names[i] in have) next
            if ($0 != "" && !seen[$0]++) print
        }' - "$@"
}

enabled_units() {
    find /etc/systemd/system -path '*.wants/*' -printf '%f\n' 2>/dev/null | sort -u || true
}

install_as_root() {
    local before policy=/usr/sbin/policy-rc.d
    # Debian starts a service as it is installed unless this file forbids it. An administrator's own is left alone.
    if [[ ! -e $policy && ! -L $policy ]]; then
        trap 'rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod 755 "$policy"
    fi
    before=$(enabled_units)
    export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    apt-get -qq update || echo "Going on with the package lists that could be fetched." >&2
    apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 satisfy --no-install-recommends --no-remove "$@" </dev/null
    if command -v systemctl >/dev/null; then
        comm -13 <(echo "$before") <(enabled_units) | xargs -r systemctl --quiet disable
    fi
}

if [[ $1 == --as-root ]]; then
    install_as_root "${@:2}"
    exit
fi
if ! command -v apt-get >/dev/null; then
    echo "There is no apt here. Install the equivalents of the packages in $* yourself: see docs/install.md." >&2
    exit
fi
wanted=$(missing "$@")
[[ $wanted ]] || exit 0
mapfile -t packages <<<"$wanted"
echo "Installing ${packages[*]}" >&2
if ((EUID == 0)); then
    install_as_root "${packages[@]}"
elif command -v sudo >/dev/null; then
    sudo bash "$0" --as-root "${packages[@]}"
else
    echo "That takes root, and there is no sudo. Run this as root, or install them first." >&2
    exit 1
fi
