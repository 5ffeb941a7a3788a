#!/usr/bin/env bash
# Cross-builds for Arm Linux, and runs the Rust tests and the tests of the formats under qemu-user.
# Needs micromamba, and Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -euo pipefail
cd "$(dirname "$0")/../.."
work="$PWD/target/arm"
target=aarch64-unknown-linux-gnu

create() {
    local prefix="$1"
    shift
    [ -d "$prefix/conda-meta" ] ||
        "${MICROMAMBA:-micromamba}" create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
}
# The oldest Rust that we support is tried on the way.
create "$work/rust" --no-deps rust=1.89 "rust-std-$target=1.89" rust-std-x86_64-unknown-linux-gnu=1.89
CONDA_OVERRIDE_GLIBC=2.28 create "$work/python" --platform linux-aarch64 --no-pyc python=3.11
.venv/bin/pip install --quiet --upgrade --target "$work/site" --platform manylinux_2_28_aarch64 \
    --platform manylinux2014_aarch64 --python-version 3.11 --only-binary :all: numpy ml_dtypes rich pillow pytest

export PATH="$work/rust/bin:$PATH"
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
export CARGO_TARGET_DIR="$work"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
export CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16
PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1 cargo build --locked --release --target "$target"
# qemu 7.2 aborts when the forked child of a process with threads starts a thread.
cargo test --locked --release --target "$target" --package tensorpack-core -- \
    --skip a_forked_child_goes_on_with_workers_of_its_own

cp -r python/tensorpack_rs "$work/site/"
cp "$work/$target/release/lib_native.so" "$work/site/tensorpack_rs/_native.abi3.so"

# Python takes this script for its executable, so the processes that tests start are emulated too.
emulated="$work/python/bin/emulated-python"
cat >"$emulated" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -0 "$emulated" "$work/python/bin/python3.11" "\$@"
SCRIPT
chmod +x "$emulated"

# The other tests watch memory, system calls or signals, where they would see the emulator's.
PYTHONPATH="$work/site" "$emulated" -m pytest -q -m "not slow" \
    tests/released/test_stored.py tests/tensors/test_{golden,slices,damage,block_checksums,literals,porting}.py \
    tests/records/test_{fixed_records,tfrecords,features,feature_forms,example_blocks,mix,select,tfds}.py "$@"
