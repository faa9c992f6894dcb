#!/bin/bash
# Runs make targets side by side, prints the output of each in one piece as it ends, and fails if any of them does.
# Usage: lanes.sh AT_ONCE 'TARGET ARGS'...
set -euo pipefail

at_once=$1
shift
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

# shellcheck disable=SC2329 # xargs calls it
lane() {
    local log=$logs/$1 target arguments outcome=passed
    export -n logs # The tests get the environment that they would get from make alone.
    export -nf lane
    read -r target arguments <<<"$2"
    echo "Started: $2"
    SECONDS=0
    make "$target" "ARGS=$arguments" </dev/null >"$log" 2>&1 || outcome=FAILED
    printf '%s in %2d min %02d s: %s\n' "$outcome" $((SECONDS / 60)) $((SECONDS % 60)) "$2" >"$log.outcome"
    exec 9>"$logs/printing"
    flock 9
    echo "######## $2"
    cat "$log" "$log.outcome"
}

export -f lane
export logs
for ((number = 1; number <= $#; number++)); do
    printf '%s\0' "$number" "${!number}"
done | xargs --null --max-args=2 --max-procs="$at_once" bash -c 'lane "$@"' lane

echo "######## Summary"
status=0
for ((number = 1; number <= $#; number++)); do
    cat "$logs/$number.outcome"
    grep -q ^passed "$logs/$number.outcome" || status=1
done
exit $status
