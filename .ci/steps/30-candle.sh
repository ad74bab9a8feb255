#!/bin/bash
# Loads the kernels of the candle-kernels crate on the CPU device, and compares samples with a GPU's recorded results.
set -euo pipefail

crates/ctxrt-ptx-proof/candle.sh target/candle
cargo run --quiet -p ctxrt-ptx-proof -- candle target/candle/ptx
