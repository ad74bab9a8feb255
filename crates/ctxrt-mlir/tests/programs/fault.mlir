// A kernel's fault stops the program at the next wait, and keeps the output before it.
// OUT: 1
// FAILS: ctxrt-mlir: mgpuStreamSynchronize:
func.func @main() {
  %c1 = arith.constant 1 : index
  %far = arith.constant 0x10000000000 : index
  %one = arith.constant 1 : i32
  %cells = gpu.alloc host_shared (%c1) : memref<?xi32>
  vector.print %one : i32
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    memref.store %one, %cells[%far] : memref<?xi32>
    gpu.terminator
  }
  vector.print %one : i32
  return
}
