// Reverses a row through the far end of 64 KiB of dynamic shared memory, which is past the default limit of 48.
!row = memref<4xi32, #gpu.address_space<workgroup>>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %bytes = arith.constant 65536 : i32
  %out = gpu.alloc host_shared () : memref<4xi32>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c4, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %bytes {
    %shared = gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
    %far = arith.constant 65520 : index
    %row = memref.view %shared[%far][] : memref<?xi8, #gpu.address_space<workgroup>> to !row
    %own = arith.index_cast %tx : index to i32
    memref.store %own, %row[%tx] : !row
    gpu.barrier
    %last = arith.constant 3 : index
    %mirror = arith.subi %last, %tx : index
    %other = memref.load %row[%mirror] : !row
    memref.store %other, %out[%tx] : memref<4xi32>
    gpu.terminator
  }
  %result = vector.load %out[%c0] : memref<4xi32>, vector<4xi32>
  // OUT: ( 3, 2, 1, 0 )
  vector.print %result : vector<4xi32>
  return
}
