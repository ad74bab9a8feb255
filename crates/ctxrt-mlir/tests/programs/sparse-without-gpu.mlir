// NEEDS: cpu
// FAILS: mgpuCreateSparseEnv: cuSPARSE needs an NVIDIA GPU
// FAILS: enable-gpu-libgen
llvm.func @mgpuCreateSparseEnv()

func.func @main() {
  llvm.call @mgpuCreateSparseEnv() : () -> ()
  return
}
