#!/bin/bash
# Checks that every combination of the ctxrt crate's features compiles without a warning.
set -euo pipefail

combinations=$(cargo metadata --no-deps --format-version 1 | python3 -c '
import itertools, json, sys

ctxrt = next(package for package in json.load(sys.stdin)["packages"] if package["name"] == "ctxrt")
features = sorted(set(ctxrt["features"]) - {"default"})
for count in range(len(features) + 1):
    for chosen in itertools.combinations(features, count):
        print("--features=" + ",".join(chosen))
')
for features in $combinations; do
  # Quiet cargo prints only what is wrong.
  if ! complaints=$(cargo check --quiet -p ctxrt --no-default-features "$features" 2>&1) || [ -n "$complaints" ]; then
    printf '%s\n%s\n' "With $features:" "$complaints" >&2
    exit 1
  fi
done
echo "$(wc -l <<<"$combinations") combinations compile"
