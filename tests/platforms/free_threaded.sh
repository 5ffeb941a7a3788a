#!/usr/bin/env bash
# Builds for conda-forge's free-threaded Python, and runs the tests there. Needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
work="$PWD/target/free-threaded"
python="$work/python/bin/python"

[ -x "$python" ] || "${MICROMAMBA:-micromamba}" create --yes --prefix "$work/python" \
    --override-channels --channel conda-forge python-freethreading pip
"$python" -m pip install --quiet --group test
CARGO_TARGET_DIR="$work" CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
    "$python" -m pip install --quiet .

"$python" -c 'import sys, tensorpack_rs; assert not sys._is_gil_enabled()'
"$python" -m pytest -q -m "not slow" "$@"
