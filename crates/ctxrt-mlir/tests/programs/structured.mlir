// A 2:4 product through cuSPARSELt, twice with one plan. Each row of A repeats 1, 2, 3, 4, of which pruning keeps
// the last two. B is the identity, and C starts as ones.
// NEEDS: gpu
!square = memref<32x32xf16>

llvm.func @mgpuCreateSparseLtEnv()
llvm.func @mgpuDestroySparseLtEnv()

func.func @main() {
  llvm.call @mgpuCreateSparseLtEnv() : () -> ()
  llvm.call @mgpuCreateSparseLtEnv() : () -> ()
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c32 = arith.constant 32 : index
  %zero = arith.constant 0.0 : f16
  %one = arith.constant 1.0 : f16
  %a_values = gpu.alloc host_shared () : !square
  %b_values = gpu.alloc host_shared () : !square
  %c_values = gpu.alloc host_shared () : !square
  scf.parallel (%row, %column) = (%c0, %c0) to (%c32, %c32) step (%c1, %c1) {
    %place = affine.apply affine_map<(j) -> (j mod 4 + 1)>(%column)
    %number = arith.index_cast %place : index to i32
    %value = arith.sitofp %number : i32 to f16
    %on_diagonal = arith.cmpi eq, %row, %column : index
    %identity = arith.select %on_diagonal, %one, %zero : f16
    memref.store %value, %a_values[%row, %column] : !square
    memref.store %identity, %b_values[%row, %column] : !square
    memref.store %one, %c_values[%row, %column] : !square
  }

  %t0 = gpu.wait async
  %a, %t1 = gpu.create_2to4_spmat async [%t0] {PRUNE_AND_CHECK} %c32, %c32, %a_values : !square
  %b, %t2 = gpu.create_dn_tensor async [%t1] %b_values, %c32, %c32 : index, index into !square
  %c, %t3 = gpu.create_dn_tensor async [%t2] %c_values, %c32, %c32 : index, index into !square
  %bytes:3, %t4 = gpu.spmm_buffer_size async [%t3] %a, %b, %c : index, index, index into f16
  %workspace, %t5 = gpu.alloc async [%t4] (%bytes#0) : memref<?xi8>
  %compressed, %t6 = gpu.alloc async [%t5] (%bytes#1) : memref<?xi8>
  %scratch, %t7 = gpu.alloc async [%t6] (%bytes#2) : memref<?xi8>
  %t8 = gpu.spmm async [%t7] %a, %b, %c, %workspace, %compressed, %scratch
      : memref<?xi8>, memref<?xi8>, memref<?xi8> into f16
  %t9 = gpu.spmm async [%t8] %a, %b, %c, %workspace, %compressed, %scratch
      : memref<?xi8>, memref<?xi8>, memref<?xi8> into f16
  %t10 = gpu.destroy_dn_tensor async [%t9] %b
  %t11 = gpu.destroy_dn_tensor async [%t10] %c
  %t12 = gpu.destroy_sp_mat async [%t11] %a
  gpu.wait [%t12]

  %last = arith.constant 31 : index
  %halves = vector.load %c_values[%last, %c0] : !square, vector<8xf16>
  %result = arith.extf %halves : vector<8xf16> to vector<8xf32>
  // OUT: ( 1, 1, 7, 9, 1, 1, 7, 9 )
  vector.print %result : vector<8xf32>
  llvm.call @mgpuDestroySparseLtEnv() : () -> ()
  return
}
