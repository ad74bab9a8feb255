// Synchronous launches from two modules, in three dimensions, with scalars of every width.
module attributes {gpu.container_module} {
gpu.module @first {
  gpu.func @number(%out: memref<2x2x2xi32>) kernel {
    %x = gpu.thread_id x
    %y = gpu.block_id y
    %z = gpu.thread_id z
    %place = affine.apply affine_map<(x, y, z) -> (100 * z + 10 * y + x)>(%x, %y, %z)
    %value = arith.index_cast %place : index to i32
    memref.store %value, %out[%z, %y, %x] : memref<2x2x2xi32>
    gpu.return
  }
}

gpu.module @second {
  gpu.func @sum(%a: i8, %b: f64, %c: i16, %d: f32, %out: memref<f64>) kernel {
    %wide_a = arith.sitofp %a : i8 to f64
    %wide_c = arith.sitofp %c : i16 to f64
    %wide_d = arith.extf %d : f32 to f64
    %ab = arith.addf %wide_a, %b : f64
    %cd = arith.addf %wide_c, %wide_d : f64
    %sum = arith.addf %ab, %cd : f64
    memref.store %sum, %out[] : memref<f64>
    gpu.return
  }
}

func.func @main() {
  %device = arith.constant 0 : i32
  gpu.set_default_device %device
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index

  %cube = gpu.alloc host_shared () : memref<2x2x2xi32>
  gpu.launch_func @first::@number blocks in (%c1, %c2, %c1) threads in (%c2, %c1, %c2) args(%cube : memref<2x2x2xi32>)
  %places = vector.load %cube[%c0, %c0, %c0] : memref<2x2x2xi32>, vector<8xi32>
  // OUT: ( 0, 1, 10, 11, 100, 101, 110, 111 )
  vector.print %places : vector<8xi32>

  %a = arith.constant -3 : i8
  %b = arith.constant 0.5 : f64
  %c = arith.constant 1000 : i16
  %d = arith.constant 0.25 : f32
  %cell = gpu.alloc host_shared () : memref<f64>
  gpu.launch_func @second::@sum blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
      args(%a : i8, %b : f64, %c : i16, %d : f32, %cell : memref<f64>)
  %sum = memref.load %cell[] : memref<f64>
  // OUT: 997.75
  vector.print %sum : f64
  return
}
}
