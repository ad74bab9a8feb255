// Six blocks in clusters of two each write their cluster's number and their place in it.
// LOWER: -gpu-lower-to-nvvm-pipeline="cubin-format=isa cubin-chip=sm_90 cubin-features=+ptx80"
module attributes {gpu.container_module} {
gpu.module @kernels {
  gpu.func @locate(%out: memref<6xi32>) kernel {
    %block = gpu.block_id x
    %cluster = nvvm.read.ptx.sreg.clusterid.x : i32
    %within = nvvm.read.ptx.sreg.cluster.ctaid.x : i32
    %ten = arith.constant 10 : i32
    %tens = arith.muli %cluster, %ten : i32
    %place = arith.addi %tens, %within : i32
    memref.store %place, %out[%block] : memref<6xi32>
    gpu.return
  }
}

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c6 = arith.constant 6 : index
  %out = gpu.alloc host_shared () : memref<6xi32>
  gpu.launch_func @kernels::@locate clusters in (%c2, %c1, %c1) blocks in (%c6, %c1, %c1) threads in (%c1, %c1, %c1)
      args(%out : memref<6xi32>)
  %result = vector.load %out[%c0] : memref<6xi32>, vector<6xi32>
  // OUT: ( 0, 1, 10, 11, 20, 21 )
  vector.print %result : vector<6xi32>
  return
}
}
