// A kernel's output comes in order with the host's, and is not lost if nobody waits for the kernel.
// OUT: 1
// OUT: kernel 2 of 0.50
// OUT: 3
// OUT: kernel 4 of 0.50
module attributes {gpu.container_module} {
gpu.module @kernels {
  gpu.func @say(%number: i32) kernel {
    %half = arith.constant 0.5 : f32
    gpu.printf "kernel %d of %.2f\n", %number, %half : i32, f32
    gpu.return
  }
}

func.func @main() {
  %c1 = arith.constant 1 : index
  %first = arith.constant 1 : i32
  %second = arith.constant 2 : i32
  %third = arith.constant 3 : i32
  %fourth = arith.constant 4 : i32
  vector.print %first : i32
  gpu.launch_func @kernels::@say blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1) args(%second : i32)
  vector.print %third : i32
  %t0 = gpu.wait async
  %t1 = gpu.launch_func async [%t0] @kernels::@say blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
      args(%fourth : i32)
  return
}
}
