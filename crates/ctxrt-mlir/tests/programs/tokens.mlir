// Two chains of tokens that join through events, with fills, copies, and frees before any wait.
module attributes {gpu.container_module} {
gpu.module @kernels {
  gpu.func @add(%sums: memref<4xi32>, %words: memref<4xi32>, %halves: memref<4xi16>) kernel {
    %i = gpu.thread_id x
    %old = memref.load %sums[%i] : memref<4xi32>
    %word = memref.load %words[%i] : memref<4xi32>
    %half = memref.load %halves[%i] : memref<4xi16>
    %wide = arith.extsi %half : i16 to i32
    %both = arith.addi %word, %wide : i32
    %new = arith.addi %old, %both : i32
    memref.store %new, %sums[%i] : memref<4xi32>
    gpu.return
  }
}

memref.global "private" @numbers : memref<4xi32> = dense<[1, 2, 3, 4]>

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %word = arith.constant 100000 : i32
  %half = arith.constant -300 : i16
  %host = memref.get_global @numbers : memref<4xi32>

  %a0 = gpu.wait async
  %sums, %a1 = gpu.alloc async [%a0] () : memref<4xi32>
  %a2 = gpu.memcpy async [%a1] %sums, %host : memref<4xi32>, memref<4xi32>

  %b0 = gpu.wait async
  %words, %b1 = gpu.alloc async [%b0] () : memref<4xi32>
  %halves, %b2 = gpu.alloc async [%b1] () : memref<4xi16>
  %b3 = gpu.memset async [%b2] %words, %word : memref<4xi32>, i32
  %b4 = gpu.memset async [%b3] %halves, %half : memref<4xi16>, i16

  %t0 = gpu.wait async [%a2, %b4]
  %t1 = gpu.launch_func async [%t0] @kernels::@add blocks in (%c1, %c1, %c1) threads in (%c4, %c1, %c1)
      args(%sums : memref<4xi32>, %words : memref<4xi32>, %halves : memref<4xi16>)
  %t2 = gpu.memcpy async [%t1] %words, %sums : memref<4xi32>, memref<4xi32>
  %b5 = gpu.dealloc async [%b4] %halves : memref<4xi16>
  %a3 = gpu.dealloc async [%a2] %sums : memref<4xi32>
  %a4 = gpu.memcpy async [%a3] %host, %words : memref<4xi32>, memref<4xi32>
  %result = vector.load %host[%c0] : memref<4xi32>, vector<4xi32>
  // OUT: ( 99701, 99702, 99703, 99704 )
  vector.print %result : vector<4xi32>
  gpu.wait [%a4, %b5, %t2]
  return
}
}
