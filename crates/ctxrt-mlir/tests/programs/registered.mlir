// Registered memory: of rank 0, a strided view, registered twice, and neighbours in one page.
!view = memref<2xi32, strided<[2], offset: 3>>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %seven = arith.constant 7 : i32
  %zeros = arith.constant dense<0> : vector<8xi32>
  %scalar = memref.alloc() : memref<i32>
  %row = memref.alloc() : memref<8xi32>
  memref.store %seven, %scalar[] : memref<i32>
  vector.store %zeros, %row[%c0] : memref<8xi32>, vector<8xi32>
  %view = memref.subview %row[3][2][2] : memref<8xi32> to !view
  %any_scalar = memref.cast %scalar : memref<i32> to memref<*xi32>
  %any_row = memref.cast %row : memref<8xi32> to memref<*xi32>
  %any_view = memref.cast %view : !view to memref<*xi32>
  gpu.host_register %any_scalar : memref<*xi32>
  gpu.host_register %any_view : memref<*xi32>
  gpu.host_register %any_row : memref<*xi32>
  gpu.host_register %any_scalar : memref<*xi32>
  gpu.host_unregister %any_row : memref<*xi32>
  gpu.host_unregister %any_scalar : memref<*xi32>

  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
             threads(%tx, %ty, %tz) in (%sx = %c2, %sy = %c1, %sz = %c1) {
    %value = memref.load %scalar[] : memref<i32>
    memref.store %value, %view[%tx] : !view
    gpu.terminator
  }
  gpu.host_unregister %any_view : memref<*xi32>
  gpu.host_unregister %any_scalar : memref<*xi32>
  %result = vector.load %row[%c0] : memref<8xi32>, vector<8xi32>
  // OUT: ( 0, 0, 0, 7, 0, 7, 0, 0 )
  vector.print %result : vector<8xi32>
  return
}
