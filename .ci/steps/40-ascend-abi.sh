#!/bin/bash
# Checks every CANN prototype, constant and layout that ctxrt-ascend uses against Huawei's headers.
# Their licence limits them to software for Huawei processors: they stay under target/ and serve this check alone.
set -euo pipefail

version=2.14.0
cache=$PWD/target/ascend-headers-$version
if [ ! -e "$cache/complete" ]; then
  rm -rf "$cache"
  # Only its headers are used, so the same wheel serves whatever this host is.
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: \
    --platform manylinux_2_28_x86_64 --python-version 3.11 --dest "$cache" "torch-npu==$version"
  python3 - "$cache" "$cache"/*.whl <<'PYTHON'
import sys
import zipfile

with zipfile.ZipFile(sys.argv[2]) as wheel:
    wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if name.startswith("torch_npu/include/acl/")])
PYTHON
  rm "$cache"/*.whl
  touch "$cache/complete"
fi

CTXRT_ASCEND_HEADERS=$cache/torch_npu/include cargo test -p ctxrt-ascend --lib header_check -- --ignored --nocapture |
  tee "$cache/log"
grep -q "ok. 2 passed" "$cache/log"
