// Each thread that fails an assertion says so, in CUDA's words, and the program stops.
// NEEDS: 22
// FAILS: block: [0,0,0], thread: [2,0,0] Assertion `only two threads` failed.
// FAILS: block: [0,0,0], thread: [3,0,0] Assertion `only two threads` failed.
// FAILS: ctxrt-mlir: mgpuStreamSynchronize:
func.func @main() {
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c4, %sy = %c1, %sz = %c1) {
    %is_expected = arith.cmpi ule, %tx, %c1 : index
    cf.assert %is_expected, "only two threads"
    gpu.terminator
  }
  return
}
