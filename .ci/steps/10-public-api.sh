#!/bin/bash
# Compares the ctxrt crate's public API with its listing. With --update, rewrites the listing.
set -euo pipefail

listing=crates/ctxrt/public-api.txt
folder=target/public-api
# rustdoc's JSON is unstable, and this lets the stable toolchain write it.
RUSTC_BOOTSTRAP=1 RUSTDOCFLAGS='-Z unstable-options --output-format json' \
  cargo doc --quiet --no-deps --all-features -p ctxrt -p ctxrt-hal --target-dir $folder
cargo run --quiet -p ctxrt-api-listing -- $folder/doc/ctxrt.json $folder/doc/ctxrt_hal.json >$folder/listing.txt

if [ "${1:-}" = --update ]; then
  cp $folder/listing.txt $listing
elif ! diff -u $listing $folder/listing.txt; then
  echo "The public API differs from $listing. A removed or changed line breaks users; for additions, run $0 --update." >&2
  exit 1
fi
