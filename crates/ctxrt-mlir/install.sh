#!/bin/sh
# Builds the library and installs it in PREFIX/lib, under its own name and under that of LLVM's.
set -eu

case ${1-} in
-*)
  echo "usage: $0 [PREFIX]    (the default is ~/.local)" >&2
  exit 2
  ;;
esac
folder=${1:-$HOME/.local}/lib
mkdir -p "$folder"

messages=$(cargo build --profile "${CTXRT_PROFILE:-release}" --manifest-path "$(dirname "$0")/Cargo.toml" \
  --message-format json-render-diagnostics)
built=$(printf '%s\n' "$messages" | sed -n 's/.*"\([^"]*\/libctxrt_mlir\.so\)".*/\1/p')
if [ ! -f "$built" ]; then
  echo "cargo built no libctxrt_mlir.so: the library is for Linux" >&2
  exit 1
fi

install -m 755 "$built" "$folder/libctxrt_mlir.so"
echo "Installed $folder/libctxrt_mlir.so"
alias=$folder/libmlir_cuda_runtime.so
if [ -e "$alias" ] || [ -L "$alias" ]; then
  [ "$(readlink "$alias")" = libctxrt_mlir.so ] || echo "Left $alias as it is: it is another library"
else
  ln -s libctxrt_mlir.so "$alias"
fi
