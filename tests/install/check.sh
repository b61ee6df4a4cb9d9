#!/bin/sh
# Installs as a new user would, from a wheel, a tarball or a repository's last commit, into an empty
# home. It then hides the folders named, and runs the demo and an example. It needs a mount
# namespace of its own.
#
#     check.sh WHEEL|TARBALL|REPOSITORY HIDDEN...
set -eu
place=$(mktemp -d)
trap 'zwerm local down --dir "$place/lab" >/dev/null 2>&1; rm -rf "$place"' EXIT
source=$1
examples=$(realpath "$(dirname "$0")/../../agent/python/examples")
shift
cd "$place"
for config in "$HOME/.config/pip/pip.conf" "$HOME/.pip/pip.conf"; do
    if [ -f "$config" ]; then export PIP_CONFIG_FILE="${PIP_CONFIG_FILE:-$config}"; fi
done
unset LIBTORCH LD_LIBRARY_PATH PYTHONPATH PYTHONPYCACHEPREFIX XDG_DATA_HOME XDG_CACHE_HOME
export CARGO_HOME="${CARGO_HOME:-$HOME/.cargo}" RUSTUP_HOME="${RUSTUP_HOME:-$HOME/.rustup}"
python3 -m venv venv
export HOME="$place/home" PATH="$place/bin:$place/venv/bin:$PATH"

if [ -d "$source" ]; then
    git clone --quiet "$source" repository
    url="file://$place/repository"
    cargo install --quiet --root . --locked --git "$url" zwerm zwermd
    LIBTORCH=$(zwermd fetch-libtorch cpu) cargo install --quiet --root . --locked --git "$url" zwerm-torch
    pip install --quiet "git+$url#subdirectory=agent/python"
    cp repository/agent/python/examples/digits.py .
    rm -rf repository
elif [ "${source%.whl}" != "$source" ]; then
    pip install --quiet "$source"
    # The programs themselves, and not scripts that start them.
    for program in zwerm zwermd zwerm-torch; do
        test -x "venv/bin/$program"
        readelf --file-header "venv/bin/$program" >/dev/null
    done
    zwermd fetch-libtorch cpu
    cp "$examples/digits.py" .
else
    tar -xzf "$source" --strip-components 1
    test -s share/man/man1/zwermd.1
    bash -n share/bash-completion/completions/zwerm
    bash -n share/zwerm/zwerm.sbatch
    zwermd fetch-libtorch cpu
    pip install --quiet share/zwerm/zwerm-*.whl
    cp share/zwerm/examples/digits.py .
fi
for folder; do mount -t tmpfs none "$folder"; done

zwerm demo --headless | tee story
grep -q 'is served as' story

pip install --quiet --no-compile torch scikit-learn
zwerm local up --dir lab --nodes 2
ZWERM_AGENT=lab/n0/agent.sock python digits.py --shard 0 --shards 2 --steps 500 &
ZWERM_AGENT=lab/n1/agent.sock python digits.py --shard 1 --shards 2 --steps 500 | tee learnt
wait $!
# Alone, a shard could not pass 0.6.
grep -q 'step 500: accuracy 0.9' learnt
echo "What was installed from $source works."
