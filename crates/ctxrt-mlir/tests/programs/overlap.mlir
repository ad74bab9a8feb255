// The first launch waits, for a bounded time, for a flag that a later launch on another stream raises.
module attributes {gpu.container_module} {
gpu.module @kernels {
  gpu.func @meet(%cells: memref<2xi32>, %raise: i32, %patience: index) kernel {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %zero = arith.constant 0 : i32
    %last = scf.while (%left = %patience) : (index) -> index {
      %flag = memref.atomic_rmw addi %raise, %cells[%c0] : (i32, memref<2xi32>) -> i32
      %seen = memref.atomic_rmw maxs %flag, %cells[%c1] : (i32, memref<2xi32>) -> i32
      %is_down = arith.cmpi eq, %flag, %zero : i32
      %may_wait = arith.cmpi ne, %left, %c0 : index
      %again = arith.andi %is_down, %may_wait : i1
      scf.condition(%again) %left : index
    } do {
    ^bb0(%left: index):
      %fewer = arith.subi %left, %c1 : index
      scf.yield %fewer : index
    }
    gpu.return
  }
}

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %long = arith.constant 10000000 : index
  %zero = arith.constant 0 : i32
  %seven = arith.constant 7 : i32
  %cells = gpu.alloc host_shared () : memref<2xi32>
  memref.store %zero, %cells[%c0] : memref<2xi32>
  memref.store %zero, %cells[%c1] : memref<2xi32>
  %a0 = gpu.wait async
  %a1 = gpu.launch_func async [%a0] @kernels::@meet blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
      args(%cells : memref<2xi32>, %zero : i32, %long : index)
  gpu.launch_func @kernels::@meet blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
      args(%cells : memref<2xi32>, %seven : i32, %c0 : index)
  gpu.wait [%a1]
  %seen = memref.load %cells[%c1] : memref<2xi32>
  // OUT: 7
  vector.print %seen : i32
  return
}
}
