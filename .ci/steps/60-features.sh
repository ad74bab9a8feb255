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
  echo "$features"
  cargo clippy --quiet -p ctxrt --no-deps --no-default-features "$features" -- -D warnings
done
