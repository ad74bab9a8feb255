#!/bin/bash
# Checks that each program that must not compile fails with its own error code, which stable rustdoc ignores.
set -euo pipefail
cd "$(dirname "$0")/../.."

# Only rustdoc gets the switch, so nothing is rebuilt.
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@"\n' >"$folder/rustdoc"
chmod +x "$folder/rustdoc"
RUSTDOC=$folder/rustdoc cargo test --quiet -p ctxrt-stress --doc
