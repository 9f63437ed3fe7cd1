module @arithmetic attributes {mhlo.num_replicas = 1 : i32} {
  func.func public @main(%x: tensor<2x3xf32> {jax.arg_info = "x"}) -> (tensor<3x2xbf16>, tensor<2x3xi1>) {
    %c = stablehlo.constant dense<[[1.0, -0.0, 0x7FC00000], [2.5e-1, 3.0, 4.0]]> : tensor<2x3xf32> loc(#loc1)
    %h = stablehlo.constant dense<"0x0000803F0000004000004040"> : tensor<3xf32>
    %b = stablehlo.broadcast_in_dim %h, dims = [1] : (tensor<3xf32>) -> tensor<2x3xf32>
    %0 = stablehlo.add %x, %c : tensor<2x3xf32>
    %1 = stablehlo.compare LT, %0, %b, FLOAT : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xi1>
    %2 = stablehlo.select %1, %0, %b : tensor<2x3xi1>, tensor<2x3xf32>
    %3 = call @helper(%2) : (tensor<2x3xf32>) -> tensor<2x3xf32>
    %4 = stablehlo.transpose %3, dims = [1, 0] : (tensor<2x3xf32>) -> tensor<3x2xf32>
    %5 = stablehlo.convert %4 : (tensor<3x2xf32>) -> tensor<3x2xbf16>
    return %5, %1 : tensor<3x2xbf16>, tensor<2x3xi1>
  }
  func.func private @helper(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {
    %0 = chlo.erf %x : tensor<2x3xf32> -> tensor<2x3xf32>
    %1 = stablehlo.reduce_precision %0, format = e5m10 : tensor<2x3xf32>
    return %1 : tensor<2x3xf32>
  }
}
#loc1 = loc("model.py":3:7)

func.func @main(%x: tensor<4x6xi32>, %i: tensor<i32>) -> tensor<2x3xi32> {
  %0 = stablehlo.slice %x [0:4:2, 1:6] : (tensor<4x6xi32>) -> tensor<2x5xi32>
  %1 = stablehlo.pad %0, %i, low = [1, 0], high = [0, -1], interior = [1, 0] : (tensor<2x5xi32>, tensor<i32>) -> tensor<4x4xi32>
  %2 = stablehlo.iota dim = 1 : tensor<4x2xi32>
  %3 = stablehlo.concatenate %1, %2, dim = 1 : (tensor<4x4xi32>, tensor<4x2xi32>) -> tensor<4x6xi32>
  %4 = stablehlo.reverse %3, dims = [0] : tensor<4x6xi32>
  %5 = stablehlo.dynamic_slice %4, %i, %i, sizes = [3, 2] : (tensor<4x6xi32>, tensor<i32>, tensor<i32>) -> tensor<3x2xi32>
  %6 = stablehlo.reshape %5 : (tensor<3x2xi32>) -> tensor<2x3xi32>
  func.return %6 : tensor<2x3xi32>
}

func.func @main(%x: tensor<1x5x5x2xf32>, %k: tensor<3x3x2x4xf32>, %w: tensor<4x2xf32>) -> tensor<1x2xf32> {
  %z = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.convolution(%x, %k) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f], window = {stride = [1, 1], pad = [[1, 1], [0, 0]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64} : (tensor<1x5x5x2xf32>, tensor<3x3x2x4xf32>) -> tensor<1x5x3x4xf32>
  %1 = "stablehlo.reduce_window"(%0, %z) <{padding = dense<0> : tensor<4x2xi64>, window_dimensions = array<i64: 1, 2, 2, 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %m = stablehlo.maximum %a, %b : tensor<f32>
    stablehlo.return %m : tensor<f32>
  }) : (tensor<1x5x3x4xf32>, tensor<f32>) -> tensor<1x4x2x4xf32>
  %2 = stablehlo.reduce(%1 init: %z) applies stablehlo.add across dimensions = [1, 2] : (tensor<1x4x2x4xf32>, tensor<f32>) -> tensor<1x4xf32>
  %3 = stablehlo.dot_general %2, %w, contracting_dims = [1] x [0], precision = [DEFAULT, DEFAULT] : (tensor<1x4xf32>, tensor<4x2xf32>) -> tensor<1x2xf32>
  func.return %3 : tensor<1x2xf32>
}

func.func @main(%x: tensor<5x3xf32>, %i: tensor<2x1xi32>) -> tensor<5x3xf32> {
  %0 = "stablehlo.gather"(%x, %i) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 3>}> : (tensor<5x3xf32>, tensor<2x1xi32>) -> tensor<2x3xf32>
  %1 = "stablehlo.scatter"(%x, %i, %0) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    stablehlo.return %b : tensor<f32>
  }) : (tensor<5x3xf32>, tensor<2x1xi32>, tensor<2x3xf32>) -> tensor<5x3xf32>
  %2 = "stablehlo.sort"(%1) <{dimension = -1 : i64, is_stable = true}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %less = stablehlo.compare LT, %a, %b, TOTALORDER : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) : (tensor<5x3xf32>) -> tensor<5x3xf32>
  func.return %2 : tensor<5x3xf32>
}

func.func @main(%n: tensor<i32>, %x: tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>> {
  %one = stablehlo.constant dense<1> : tensor<i32>
  %0:2 = stablehlo.while(%i = %one, %y = %x) : tensor<i32>, tensor<4xcomplex<f32>>
  cond {
    %more = stablehlo.compare LT, %i, %n, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<i32>
    %f = stablehlo.fft %y, type = FFT, length = [4] : (tensor<4xcomplex<f32>>) -> tensor<4xcomplex<f32>>
    stablehlo.return %next, %f : tensor<i32>, tensor<4xcomplex<f32>>
  }
  %1 = "stablehlo.case"(%0#0) ({
    stablehlo.return %0#1 : tensor<4xcomplex<f32>>
  }, {
    %c = stablehlo.constant dense<(1.0, -2.0)> : tensor<4xcomplex<f32>>
    stablehlo.return %c : tensor<4xcomplex<f32>>
  }) : (tensor<i32>) -> tensor<4xcomplex<f32>>
  func.return %1 : tensor<4xcomplex<f32>>
}
