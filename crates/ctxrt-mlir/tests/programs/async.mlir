// Tasks that fork and join. LLVM 22 hands their streams on as events, and the first kernel is slow enough to show a
// wait that does nothing.
// LOWER: -gpu-kernel-outlining -convert-scf-to-cf
// LOWER: -pass-pipeline='builtin.module(gpu.module(strip-debuginfo,convert-gpu-to-nvvm),nvvm-attach-target{chip=sm_80 features=+ptx76})'
// LOWER: -gpu-async-region -gpu-to-llvm -reconcile-unrealized-casts -gpu-module-to-binary=format=isa
// LOWER: -async-to-async-runtime -async-runtime-ref-counting -convert-async-to-llvm -convert-vector-to-llvm
// LOWER: -convert-func-to-llvm -convert-arith-to-llvm -convert-cf-to-llvm -reconcile-unrealized-casts
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %steps = arith.constant 20000 : index
  %cells = memref.alloc() : memref<3xi32>
  %any = memref.cast %cells : memref<3xi32> to memref<*xi32>
  %zero = arith.constant 0 : i32
  memref.store %zero, %cells[%c0] : memref<3xi32>
  gpu.host_register %any : memref<*xi32>
  %c2 = arith.constant 2 : index

  %counted = async.execute {
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
      %one = arith.constant 1 : i32
      scf.for %step = %c0 to %steps step %c1 {
        %old = memref.atomic_rmw addi %one, %cells[%c0] : (i32, memref<3xi32>) -> i32
      }
      gpu.terminator
    }
    async.yield
  }
  %doubled = async.execute [%counted] {
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
      %count = memref.load %cells[%c0] : memref<3xi32>
      %twice = arith.addi %count, %count : i32
      memref.store %twice, %cells[%c1] : memref<3xi32>
      gpu.terminator
    }
    async.yield
  }
  %squared = async.execute [%counted] {
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
      %count = memref.load %cells[%c0] : memref<3xi32>
      %square = arith.muli %count, %count : i32
      memref.store %square, %cells[%c2] : memref<3xi32>
      gpu.terminator
    }
    async.yield
  }
  %joined = async.execute [%doubled, %squared] {
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
               threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
      %twice = memref.load %cells[%c1] : memref<3xi32>
      %square = memref.load %cells[%c2] : memref<3xi32>
      %sum = arith.addi %twice, %square : i32
      memref.store %sum, %cells[%c0] : memref<3xi32>
      gpu.terminator
    }
    async.yield
  }
  async.await %joined : !async.token
  %sum = memref.load %cells[%c0] : memref<3xi32>
  // OUT: 400040000
  vector.print %sum : i32
  return
}
