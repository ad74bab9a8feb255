// Reductions over a block of several warps, and a shuffle within one.
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 96 : index
  %out = gpu.alloc host_shared () : memref<3xi32>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) {
    %own = arith.index_cast %tx : index to i32
    %mask = arith.constant 5 : i32
    %width = arith.constant 32 : i32
    %sum = gpu.all_reduce add %own uniform {} : (i32) -> i32
    %largest = gpu.all_reduce maxsi %own uniform {} : (i32) -> i32
    %partner, %valid = gpu.shuffle xor %own, %mask, %width : i32
    %reporter = arith.constant 70 : index
    %reports = arith.cmpi eq, %tx, %reporter : index
    scf.if %reports {
      memref.store %sum, %out[%c0] : memref<3xi32>
      memref.store %largest, %out[%c1] : memref<3xi32>
      memref.store %partner, %out[%c2] : memref<3xi32>
    }
    gpu.terminator
  }
  %result = vector.load %out[%c0] : memref<3xi32>, vector<3xi32>
  // OUT: ( 4560, 95, 67 )
  vector.print %result : vector<3xi32>
  return
}
