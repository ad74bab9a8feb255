#!/bin/bash
# Runs the PTX executor's tests for 64-bit Arm under QEMU, since it has vector code of its own there.
set -euo pipefail

[ "$(uname -m)" = aarch64 ] && { echo "the workspace's tests have run on Arm itself"; exit 0; }
packages=(qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
root=()
[ "$(id -u)" = 0 ] || root=(sudo)
if ! command -v qemu-aarch64 >/dev/null || ! command -v aarch64-linux-gnu-gcc >/dev/null; then
  "${root[@]}" apt-get update -qq
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${packages[@]}" >/dev/null
fi
rustup target add aarch64-unknown-linux-gnu

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER='qemu-aarch64 -L /usr/aarch64-linux-gnu'
CTXRT_FUZZ_ROUNDS=300 cargo test --quiet --target aarch64-unknown-linux-gnu -p ctxrt-ptx-proof --test executor
