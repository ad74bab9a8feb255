// Every cuSPARSE product and format, with A = [[1, 2], [0, 3]]. Each output starts as ones, and is added to.
// NEEDS: gpu
!indices = memref<?xi32>
!values = memref<?xf32>

llvm.func @mgpuCreateSparseEnv()
llvm.func @mgpuDestroySparseEnv()

// Lists have room for six, of which each user reads as many as it needs.
func.func @indices(%list: vector<6xi32>) -> !indices {
  %c0 = arith.constant 0 : index
  %c6 = arith.constant 6 : index
  %memory = gpu.alloc host_shared (%c6) : !indices
  vector.store %list, %memory[%c0] : !indices, vector<6xi32>
  return %memory : !indices
}

func.func @values(%list: vector<4xf32>) -> !values {
  %c0 = arith.constant 0 : index
  %c4 = arith.constant 4 : index
  %memory = gpu.alloc host_shared (%c4) : !values
  vector.store %list, %memory[%c0] : !values, vector<4xf32>
  return %memory : !values
}

func.func @ones() -> !values {
  %list = arith.constant dense<1.0> : vector<4xf32>
  %memory = call @values(%list) : (vector<4xf32>) -> !values
  return %memory : !values
}

func.func @show(%memory: !values) {
  %c0 = arith.constant 0 : index
  %list = vector.load %memory[%c0] : !values, vector<4xf32>
  vector.print %list : vector<4xf32>
  return
}

func.func @main() {
  llvm.call @mgpuCreateSparseEnv() : () -> ()
  llvm.call @mgpuCreateSparseEnv() : () -> ()
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %row_starts_list = arith.constant dense<[0, 2, 3, 0, 0, 0]> : vector<6xi32>
  %column_starts_list = arith.constant dense<[0, 1, 3, 0, 0, 0]> : vector<6xi32>
  %rows_list = arith.constant dense<[0, 0, 1, 0, 0, 0]> : vector<6xi32>
  %columns_list = arith.constant dense<[0, 1, 1, 0, 0, 0]> : vector<6xi32>
  %pairs_list = arith.constant dense<[0, 0, 0, 1, 1, 1]> : vector<6xi32>
  %entries_list = arith.constant dense<[1.0, 2.0, 3.0, 0.0]> : vector<4xf32>
  %dense_list = arith.constant dense<[10.0, 20.0, 30.0, 40.0]> : vector<4xf32>
  %row_starts = call @indices(%row_starts_list) : (vector<6xi32>) -> !indices
  %column_starts = call @indices(%column_starts_list) : (vector<6xi32>) -> !indices
  %rows = call @indices(%rows_list) : (vector<6xi32>) -> !indices
  %columns = call @indices(%columns_list) : (vector<6xi32>) -> !indices
  %pairs = call @indices(%pairs_list) : (vector<6xi32>) -> !indices
  %entries = call @values(%entries_list) : (vector<4xf32>) -> !values
  %dense = call @values(%dense_list) : (vector<4xf32>) -> !values

  %t = gpu.wait async
  %csr, %t1 = gpu.create_csr async [%t] %c2, %c2, %c3, %row_starts, %columns, %entries : !indices, !indices, !values
  %csc, %t2 = gpu.create_csc async [%t] %c2, %c2, %c3, %column_starts, %rows, %entries : !indices, !indices, !values
  %coo, %t3 = gpu.create_coo async [%t] %c2, %c2, %c3, %rows, %columns, %entries : !indices, !indices, !values
  %aos, %t4 = gpu.create_coo_aos async [%t] %c2, %c2, %c3, %pairs, %entries : !indices, !values
  %x, %t5 = gpu.create_dn_tensor async [%t] %dense, %c2 : index into !values
  %b, %t6 = gpu.create_dn_tensor async [%t] %dense, %c2, %c2 : index, index into !values
  %room = arith.constant 65536 : index
  %workspace, %t7 = gpu.alloc async [%t] (%room) : memref<?xi8>

  // y = 1 + 3 A x + A' x
  %y_values = call @ones() : () -> !values
  %y, %v0 = gpu.create_dn_tensor async [%t] %y_values, %c2 : index into !values
  %v_bytes, %v1 = gpu.spmv_buffer_size async [%v0] %csr, %x, %y into f32
  %v_space, %v2 = gpu.alloc async [%v1] (%v_bytes) : memref<?xi8>
  %v3 = gpu.spmv async [%v2] %csr, %x, %y, %v_space : memref<?xi8> into f32
  %v4 = gpu.spmv async [%v3] %csc, %x, %y, %workspace : memref<?xi8> into f32
  %v5 = gpu.spmv async [%v4] %aos, %x, %y, %workspace : memref<?xi8> into f32
  %v6 = gpu.spmv async [%v5] %coo{TRANSPOSE}, %x, %y, %workspace : memref<?xi8> into f32
  %v7 = gpu.destroy_dn_tensor async [%v6] %y
  // Only this free waits for the product.
  %v8 = gpu.dealloc async [%v7] %workspace : memref<?xi8>
  // OUT: ( 161, 261, 1, 1 )
  call @show(%y_values) : (!values) -> ()

  // C = 1 + A B
  %c_values = call @ones() : () -> !values
  %m0 = gpu.wait async
  %c, %m1 = gpu.create_dn_tensor async [%m0] %c_values, %c2, %c2 : index, index into !values
  %m_bytes, %m2 = gpu.spmm_buffer_size async [%m1] %csr, %b, %c : index into f32
  %m_space, %m3 = gpu.alloc async [%m2] (%m_bytes) : memref<?xi8>
  %m4 = gpu.spmm async [%m3] %csr, %b, %c, %m_space : memref<?xi8> into f32
  %m5 = gpu.destroy_dn_tensor async [%m4] %c
  gpu.wait [%m5]
  // OUT: ( 71, 101, 91, 121 )
  call @show(%c_values) : (!values) -> ()

  // 1 + B B, at A's positions and in one block.
  %sampled_values = call @ones() : () -> !values
  %block_values = call @ones() : () -> !values
  %s0 = gpu.wait async
  %sampled, %s1 = gpu.create_csr async [%s0] %c2, %c2, %c3, %row_starts, %columns, %sampled_values
      : !indices, !indices, !values
  %s_bytes, %s2 = gpu.sddmm_buffer_size async [%s1] %b, %b, %sampled into f32
  %s_space, %s3 = gpu.alloc async [%s2] (%s_bytes) : memref<?xi8>
  %s4 = gpu.sddmm async [%s3] %b, %b, %sampled, %s_space : memref<?xi8> into f32
  %block, %s5 = gpu.create_bsr async [%s4] %c1, %c1, %c1, %c2, %c2, %column_starts, %rows, %block_values
      : !indices, !indices, !values
  %b_bytes, %s6 = gpu.sddmm_buffer_size async [%s5] %b, %b, %block into f32
  %b_space, %s7 = gpu.alloc async [%s6] (%b_bytes) : memref<?xi8>
  %s8 = gpu.sddmm async [%s7] %b, %b, %block, %b_space : memref<?xi8> into f32
  %s9 = gpu.destroy_sp_mat async [%s8] %block
  gpu.wait [%s9]
  // OUT: ( 701, 1001, 2201, 1 )
  call @show(%sampled_values) : (!values) -> ()
  // OUT: ( 701, 1001, 1501, 2201 )
  call @show(%block_values) : (!values) -> ()

  // A A, whose positions are not known beforehand.
  %no_indices = arith.constant dense<0> : vector<6xi32>
  %no_values = arith.constant dense<0.0> : vector<4xf32>
  %square_starts = call @indices(%no_indices) : (vector<6xi32>) -> !indices
  %square_columns = call @indices(%no_indices) : (vector<6xi32>) -> !indices
  %square_values = call @values(%no_values) : (vector<4xf32>) -> !values
  %g0 = gpu.wait async
  %none, %g1 = gpu.alloc async [%g0] (%c0) : !values
  %square, %g2 = gpu.create_csr async [%g1] %c2, %c2, %c0, %square_starts, %square_columns, %none
      : !indices, !indices, !values
  %plan, %g3 = gpu.spgemm_create_descr async [%g2]
  %first_bytes, %g4 = gpu.spgemm_work_estimation_or_compute async [%g3] {WORK_ESTIMATION}
      %csr, %csr, %square, %plan, %c0, %none : f32 into !values
  %first_space, %g5 = gpu.alloc async [%g4] (%first_bytes) : memref<?xi8>
  %first_used, %g6 = gpu.spgemm_work_estimation_or_compute async [%g5] {WORK_ESTIMATION}
      %csr, %csr, %square, %plan, %first_bytes, %first_space : f32 into memref<?xi8>
  %second_bytes, %g7 = gpu.spgemm_work_estimation_or_compute async [%g6] {COMPUTE}
      %csr, %csr, %square, %plan, %c0, %none : f32 into !values
  %second_space, %g8 = gpu.alloc async [%g7] (%second_bytes) : memref<?xi8>
  %second_used, %g9 = gpu.spgemm_work_estimation_or_compute async [%g8] {COMPUTE}
      %csr, %csr, %square, %plan, %second_bytes, %second_space : f32 into memref<?xi8>
  %height, %width, %count, %g10 = gpu.spmat_get_size async [%g9] %square
  %g11 = gpu.set_csr_pointers async [%g10] %square, %square_starts, %square_columns, %square_values
      : !indices, !indices, !values
  %g12 = gpu.spgemm_copy async [%g11] %csr, %csr, %square, %plan : f32
  %g13 = gpu.spgemm_destroy_descr async [%g12] %plan
  gpu.wait [%g13]
  // OUT: 3
  vector.print %count : index
  // OUT: ( 1, 8, 9, 0 )
  call @show(%square_values) : (!values) -> ()

  llvm.call @mgpuDestroySparseEnv() : () -> ()
  llvm.call @mgpuDestroySparseEnv() : () -> ()
  return
}
