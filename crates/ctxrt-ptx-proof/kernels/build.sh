#!/bin/bash
# Compiles the kernels beside this script. After a change, record the fixtures again.
set -euo pipefail
cd "$(dirname "$0")"

# Drops comments, debug sections, the build's directory and spare blanks.
compile() {
    local source=$1 target=$2
    shift 2
    "${NVCC:-nvcc}" -arch=sm_90 -ptx "$@" "$source.cu" -o "$target.ptx"
    sed -i -E '/^\s*\.section/,/^\s*}/d; s|(\.file\s+[0-9]+ ").*/|\1|; s|//.*||; s/\s+/ /g; s/^ | $//g; /^$/d' "$target.ptx"
    sed -i 's/, debug$//' "$target.ptx"
}

compile speed speed
compile flow flow
compile flow flow-debug -G
compile together together
compile together together-debug -G
