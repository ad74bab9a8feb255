// 64 tasks on the async runtime's threads, each with its own stream, memory and launch.
// LOWER: -async-to-async-runtime -async-runtime-ref-counting -convert-async-to-llvm
// LOWER: -gpu-lower-to-nvvm-pipeline="cubin-format=isa cubin-chip=sm_80 cubin-features=+ptx76"
func.func @square(%value: i64) -> i64 {
  %c1 = arith.constant 1 : index
  %host = memref.alloca() : memref<i64>
  memref.store %value, %host[] : memref<i64>
  %t0 = gpu.wait async
  %cell, %t1 = gpu.alloc async [%t0] () : memref<i64>
  %t2 = gpu.memcpy async [%t1] %cell, %host : memref<i64>, memref<i64>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
    %old = memref.load %cell[] : memref<i64>
    %new = arith.muli %old, %old : i64
    memref.store %new, %cell[] : memref<i64>
    gpu.terminator
  }
  %t3 = gpu.memcpy async [%t2] %host, %cell : memref<i64>, memref<i64>
  %t4 = gpu.dealloc async [%t3] %cell : memref<i64>
  gpu.wait [%t4]
  %square = memref.load %host[] : memref<i64>
  return %square : i64
}

memref.global "private" @total : memref<i64> = dense<0>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %tasks = arith.constant 64 : index
  %total = memref.get_global @total : memref<i64>
  %group = async.create_group %tasks : !async.group
  scf.for %task = %c0 to %tasks step %c1 {
    %done = async.execute {
      %value = arith.index_cast %task : index to i64
      %square = func.call @square(%value) : (i64) -> i64
      %old = memref.atomic_rmw addi %square, %total[] : (i64, memref<i64>) -> i64
      async.yield
    }
    %rank = async.add_to_group %done, %group : !async.token
  }
  async.await_all %group
  %sum = memref.load %total[] : memref<i64>
  // OUT: 85344
  vector.print %sum : i64
  return
}
