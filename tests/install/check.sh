#!/bin/sh
# Uses the tarball as a new user would: with an empty home, and with the checkout and the caches
# hidden. It runs in a mount namespace of its own.
#
#     check.sh TARBALL HIDDEN...
set -eu
place=$(mktemp -d)
trap 'zwerm local down --dir "$place/lab" >/dev/null 2>&1; rm -rf "$place"' EXIT
tar -xzf "$1" -C "$place" --strip-components 1
shift
cd "$place"
for folder; do mount -t tmpfs none "$folder"; done
for config in "$HOME/.config/pip/pip.conf" "$HOME/.pip/pip.conf"; do
    if [ -f "$config" ]; then export PIP_CONFIG_FILE="${PIP_CONFIG_FILE:-$config}"; fi
done
unset LIBTORCH LD_LIBRARY_PATH PYTHONPATH PYTHONPYCACHEPREFIX XDG_DATA_HOME XDG_CACHE_HOME
export HOME="$place/home" PATH="$place/bin:$PATH"

test -s share/man/man1/zwermd.1
bash -n share/bash-completion/completions/zwerm
bash -n share/zwerm/zwerm.sbatch
zwermd fetch-libtorch cpu
zwerm demo --headless | tee story
grep -q 'is served as' story

python3 -m venv venv
venv/bin/pip install --quiet share/zwerm/zwerm-*.whl
zwerm local up --dir lab --nodes 2
venv/bin/python - <<'PYTHON'
import numpy as np
import zwerm

arrays = [np.full(8, k, np.float32) for k in range(2)]
members = [
    zwerm.Averager([array], "r", agent=f"lab/n{k}/agent.sock")
    for k, array in enumerate(arrays)
]
for control in [member.step(wait=False, timeout=60) for member in members]:
    control.result()
assert all((array == 0.5).all() for array in arrays), arrays
PYTHON
echo "The tarball works."
