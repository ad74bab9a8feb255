#!/bin/bash
# Uses ctxrt as others get it, outside the checkout: from a git URL, and from the packaged crates alone.
set -euo pipefail

checkout=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
export CARGO_TARGET_DIR=$outside/target CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false CTXRT_DEVICE=cpu

# Builds and runs the first example in a new crate, with this line as its only dependency.
run_program() {
  mkdir -p "$1/src"
  cp "$checkout/crates/ctxrt/examples/first.rs" "$1/src/main.rs"
  cp "$checkout/crates/ctxrt/examples/saxpy.ptx" "$1/src/"
  printf '[package]\nname = "user"\nedition = "2024"\n\n[dependencies]\n%s\n' "$2" >"$1/Cargo.toml"
  (cd "$1" && cargo run --quiet) | grep '^8 tenants verified on cpu'
}

# Installs the command with these arguments, and runs a kernel through a worker process.
run_command() {
  local root=$1
  shift
  cargo install --quiet --debug --root "$root" "$@"
  python3 -c 'import struct, sys
header = b"{\"descr\": \"<f4\", \"fortran_order\": False, \"shape\": (2,)}\n"
sys.stdout.buffer.write(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + struct.pack("<2f", 1, 2))' >x.npy
  "$root/bin/ctxrt" run "$checkout/crates/ctxrt/examples/saxpy.ptx" saxpy --grid 1 --block 2 --isolation process \
    i32:2 f32:3 in:x.npy inout:x.npy | grep -F 'f32[2] = [4.0, 8.0]'
}

echo "A repository of the working tree"
git init --quiet "$outside/repository"
git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -cT - | tar -xC "$outside/repository"
cd "$outside/repository"
git add --all
git -c user.name=CI -c user.email=ci@localhost -c commit.gpgsign=false commit --quiet --no-verify --message Snapshot

echo "Packaging"
published=$(cargo metadata --no-deps --format-version 1 | python3 -c '
import json, sys

for package in json.load(sys.stdin)["packages"]:
    if package["publish"] != []:
        for field in ["description", "documentation", "license", "readme", "keywords", "categories", "rust_version"]:
            assert package[field], package["name"] + " has no " + field
        print(package["name"])
')
# They are built below, together and with nothing else at hand.
cargo package --quiet --no-verify --target-dir "$outside/packaging" $(printf -- '-p %s ' $published)

echo "From the git URL"
cd "$outside"
run_program "$outside/git-user" "ctxrt = { git = \"file://$outside/repository\" }"
run_command "$outside/git-root" --git "file://$outside/repository" ctxrt-cli
rm -rf "$outside/repository"

echo "From the packages"
mkdir -p "$outside/packaged/.cargo"
cd "$outside/packaged"
echo '[patch.crates-io]' >.cargo/config.toml
for name in $published; do
  mkdir "$name"
  tar -xzf "$outside/packaging/package/$name"-[0-9]*.crate --strip-components=1 -C "$name"
  # The locks name a registry that does not have these crates yet.
  rm "$name/Cargo.lock"
  test -s "$name/README.md"
  cmp "$name/LICENSE-MIT" "$checkout/LICENSE-MIT"
  cmp "$name/LICENSE-APACHE" "$checkout/LICENSE-APACHE"
  echo "$name = { path = \"$PWD/$name\" }" >>.cargo/config.toml
done
run_program user 'ctxrt = "*"'
run_command "$outside/packaged-root" --path ctxrt-cli
# Whatever the command does not depend on.
for name in $published; do
  grep -q "^name = \"$name\"" <(sed '/patch.unused/,$d' user/Cargo.lock) || [ "$name" = ctxrt-cli ] ||
    (cd "$name" && cargo build --quiet)
done
echo "Packaged and used:" $published
