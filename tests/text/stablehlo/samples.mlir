// One small program after each `// -----`, with its expected results on the `// gives:` line.
// gives: [[[0, 6, 12]]]
module @IrToHlo.7 attributes {mhlo.cross_program_prefetches = [], mhlo.is_dynamic = false} {
  func.func @main() -> tuple<tensor<3xi32>> {
    %i = "mhlo.iota"() {iota_dimension = 0 : i64} : () -> tensor<3xi32>
    %m = "mhlo.broadcast_in_dim"(%i) {broadcast_dimensions = dense<1> : tensor<1xi64>} : (tensor<3xi32>) -> tensor<2x3xi32>
    %v = mhlo.constant dense<3> : tensor<2xi32>
    %d = stablehlo.dot %v, %m, precision = [DEFAULT, HIGHEST] : (tensor<2xi32>, tensor<2x3xi32>) -> tensor<3xi32>
    %t = stablehlo.tuple %d {xla_shape = "(s32[3]{0})"} : tuple<tensor<3xi32>>
    return %t : tuple<tensor<3xi32>>
  }
}
// -----
// A loop and a branch within it that use values from outside both.
// gives: [3, 12]
func.func @main() -> (tensor<i32>, tensor<i32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %two = stablehlo.add %one, %one : tensor<i32>
  %three = stablehlo.add %two, %one : tensor<i32>
  %five = stablehlo.add %two, %three : tensor<i32>
  %r:2 = stablehlo.while(%i = %zero, %total = %zero) : tensor<i32>, tensor<i32> attributes {unit} cond {
    %more = stablehlo.compare LT, %i, %three : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %step = "stablehlo.case"(%i) ({
      stablehlo.return %two : tensor<i32>
    }, {
      stablehlo.return %five : tensor<i32>
    }) : (tensor<i32>) -> tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    %sum = stablehlo.add %total, %step : tensor<i32>
    stablehlo.return %next, %sum : tensor<i32>, tensor<i32>
  }
  return %r#0, %r#1 : tensor<i32>, tensor<i32>
}
// -----
// Regions on scalars that use a computed outer value.
// gives: [5, [5, 3, 4], [5, 3, 9], [9, 6, 7], [1, 5, 4], [5, 6, 10], 10]
func.func @main() -> (tensor<i32>, tensor<3xi32>, tensor<3xi32>, tensor<3xi32>, tensor<3xi32>, tensor<3xi32>, tensor<i32>) {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %minus = stablehlo.constant dense<-5> : tensor<i32>
  %cap = stablehlo.negate %minus : tensor<i32>
  %x = stablehlo.constant dense<[4, 1, 2]> : tensor<3xi32>
  %0 = stablehlo.reduce(%x init: %zero) across dimensions = [0] : (tensor<3xi32>, tensor<i32>) -> tensor<i32>
    reducer(%a: tensor<i32>, %b: tensor<i32>) {
      %s = stablehlo.add %a, %b : tensor<i32>
      %m = stablehlo.minimum %s, %cap : tensor<i32>
      stablehlo.return %m : tensor<i32>
    }
  %w = stablehlo.constant dense<[9, 1, 2, 2]> : tensor<4xi32>
  %1 = "stablehlo.reduce_window"(%w, %zero) <{window_dimensions = array<i64: 2>}> ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %s = stablehlo.add %a, %b : tensor<i32>
      %m = stablehlo.minimum %s, %cap : tensor<i32>
      stablehlo.return %m : tensor<i32>
  }) : (tensor<4xi32>, tensor<i32>) -> tensor<3xi32>
  %y = stablehlo.constant dense<[9, 3, 5]> : tensor<3xi32>
  %2 = "stablehlo.sort"(%y) ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %p = stablehlo.remainder %a, %cap : tensor<i32>
      %q = stablehlo.remainder %b, %cap : tensor<i32>
      %less = stablehlo.compare LT, %p, %q, SIGNED : (tensor<i32>, tensor<i32>) -> tensor<i1>
      stablehlo.return %less : tensor<i1>
  }) : (tensor<3xi32>) -> tensor<3xi32>
  %3 = "stablehlo.map"(%x) ({
    ^bb0(%a: tensor<i32>):
      %s = stablehlo.add %a, %cap : tensor<i32>
      stablehlo.return %s : tensor<i32>
  }) {dimensions = array<i64: 0>} : (tensor<3xi32>) -> tensor<3xi32>
  %z = stablehlo.constant dense<[1, 2, 4]> : tensor<3xi32>
  %at = stablehlo.constant dense<1> : tensor<1xi32>
  %4 = "stablehlo.scatter"(%z, %at, %zero) ({
    ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      stablehlo.return %cap : tensor<i32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0], scatter_dims_to_operand_dims = [0]>}
    : (tensor<3xi32>, tensor<1xi32>, tensor<i32>) -> tensor<3xi32>
  %u = stablehlo.constant dense<[0, -4, -1]> : tensor<3xi32>
  %5:2 = chlo.scan(%u) inits(%zero) dimension=0 {
    ^bb0(%a: tensor<i32>, %carry: tensor<i32>):
      %s = stablehlo.add %a, %carry : tensor<i32>
      %t = stablehlo.add %s, %cap : tensor<i32>
      stablehlo.return %t, %t : tensor<i32>, tensor<i32>
  } : (tensor<3xi32>, tensor<i32>) -> (tensor<3xi32>, tensor<i32>)
  return %0, %1, %2, %3, %4, %5#0, %5#1
    : tensor<i32>, tensor<3xi32>, tensor<3xi32>, tensor<3xi32>, tensor<3xi32>, tensor<3xi32>, tensor<i32>
}
// -----
// A reducer may be wider than its operands.
// gives: [300]
func.func @only_function() -> tensor<i32> {
  %x = stablehlo.constant dense<100> : tensor<3xi8>
  %zero = stablehlo.constant dense<0> : tensor<i8>
  %0 = stablehlo.reduce(%x init: %zero) across dimensions = [0] : (tensor<3xi8>, tensor<i8>) -> tensor<i32>
    reducer(%a: tensor<i32>, %b: tensor<i32>) {
      %s = stablehlo.add %a, %b : tensor<i32>
      stablehlo.return %s : tensor<i32>
    }
  return %0 : tensor<i32>
}
// -----
// Size operands that are only known at run time.
// gives: [[2, 4], [2, 3], [0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0], [3, 4], [[[1], [3], [5], [7], [9], [5]]]]
func.func @main() -> (tensor<2xi32>, tensor<2xi32>, tensor<11xi32>, tensor<2xi32>, tensor<1x6x1xi32>) {
  %x = stablehlo.constant dense<[1, 2, 3, 4, 5]> : tensor<5xi32>
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %unit = stablehlo.constant dense<1> : tensor<1xi64>
  %one = stablehlo.abs %unit : tensor<1xi64>
  %two = stablehlo.add %one, %one : tensor<1xi64>
  %three = stablehlo.add %two, %one : tensor<1xi64>
  %four = stablehlo.add %two, %two : tensor<1xi64>
  %0 = stablehlo.real_dynamic_slice %x, %one, %four, %two
    : (tensor<5xi32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<2xi32>
  %1 = stablehlo.real_dynamic_slice %x, %one, %three, %unit
    : (tensor<5xi32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<2xi32>
  %2 = stablehlo.dynamic_pad %x, %zero, %one, %one, %one
    : (tensor<5xi32>, tensor<i32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<11xi32>
  %3 = "stablehlo.dynamic_gather"(%x, %two, %two) {
    dimension_numbers = #stablehlo.gather<offset_dims = [0], start_index_map = [0]>
  } : (tensor<5xi32>, tensor<1xi64>, tensor<1xi64>) -> tensor<2xi32>
  %image = stablehlo.reshape %x : (tensor<5xi32>) -> tensor<1x5x1xi32>
  %taps = stablehlo.constant dense<1> : tensor<2x1x1xi32>
  %padding = stablehlo.broadcast_in_dim %one, dims = [0] : (tensor<1xi64>) -> tensor<1x2xi64>
  %4 = "stablehlo.dynamic_conv"(%image, %taps, %padding) {
    dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>, batch_group_count = 1, feature_group_count = 1
  } : (tensor<1x5x1xi32>, tensor<2x1x1xi32>, tensor<1x2xi64>) -> tensor<1x6x1xi32>
  return %0, %1, %2, %3, %4 : tensor<2xi32>, tensor<2xi32>, tensor<11xi32>, tensor<2xi32>, tensor<1x6x1xi32>
}
// -----
// Bounded dimensions, with aliases of an attribute and a type.
// gives: [3, 2, 3]
#bounds = #stablehlo.bounds<4>
!short = tensor<?xi32, #bounds>
func.func @main() -> (tensor<i32>, tensor<i32>, tensor<i32>) {
  %x = stablehlo.constant dense<[1, 2, 3, 4]> : tensor<4xi32>
  %two = stablehlo.constant dense<2> : tensor<i32>
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %y = stablehlo.set_dimension_size %x, %two, dim = 0 : (tensor<4xi32>, tensor<i32>) -> !short
  %0 = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [0] : (!short, tensor<i32>) -> tensor<i32>
  %1 = stablehlo.get_dimension_size %y, dim = 0 : (tensor<?xi32, #mhlo.type_extensions<bounds = [4]>>) -> tensor<i32>
  %three = stablehlo.constant dense<3> : tensor<1xi64>
  %z = stablehlo.dynamic_iota %three, dim = 0 : (tensor<1xi64>) -> !short
  %2 = stablehlo.reduce(%z init: %zero) applies stablehlo.add across dimensions = [0] : (!short, tensor<i32>) -> tensor<i32>
  return %0, %1, %2 : tensor<i32>, tensor<i32>, tensor<i32>
}
// -----
// The older ops.
// gives: [[[14, 32], [32, 77]], [5, 7, 9], [[3], [4]], [[3, 1], [6, 4]], [[2, 0], [2, 0]], [14, 77]]
func.func @main() -> (tensor<2x2xi32>, tensor<3xi32>, tensor<2x1xi32>, tensor<2x2xi32>, tensor<2x2xi32>, tensor<2xi32>) {
  %x = stablehlo.constant dense<[[1, 2, 3], [4, 5, 6]]> : tensor<2x3xi32>
  %0 = stablehlo.einsum %x, %x, config = "ab,cb->ca" : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2x2xi32>
  %1 = stablehlo.unary_einsum %x, config = "ab->b" : (tensor<2x3xi32>) -> tensor<3xi32>
  %each = stablehlo.constant dense<[[2], [0]]> : tensor<2x1xi32>
  %2 = "stablehlo.torch_index_select"(%x, %each) {dim = 1 : i64, batch_dims = 1 : i64}
    : (tensor<2x3xi32>, tensor<2x1xi32>) -> tensor<2x1xi32>
  %both = stablehlo.constant dense<[2, 0]> : tensor<2xi32>
  %3 = "stablehlo.torch_index_select"(%x, %both) {dim = -1 : i64, batch_dims = 0 : i64}
    : (tensor<2x3xi32>, tensor<2xi32>) -> tensor<2x2xi32>
  %4 = stablehlo.broadcast %both, sizes = [2] : (tensor<2xi32>) -> tensor<2x2xi32>
  %5 = stablehlo.einsum %x, %x, config = "...b,...b->..." : (tensor<2x3xi32>, tensor<2x3xi32>) -> tensor<2xi32>
  return %0, %1, %2, %3, %4, %5
    : tensor<2x2xi32>, tensor<3xi32>, tensor<2x1xi32>, tensor<2x2xi32>, tensor<2x2xi32>, tensor<2xi32>
}
// -----
// CHLO.
// gives: [[[11, 12], [21, 22]], [[True, False], [True, True]], [True, False], [-7 + 24j], [3 - 4j], [2.5, 2.5], [0j], [1 - 2j]]
func.func @main() -> (tensor<2x2xf32>, tensor<2x2xi1>, tensor<2xi1>, tensor<1xcomplex<f32>>, tensor<1xcomplex<f32>>,
                      tensor<2xf32>, tensor<1xcomplex<f32>>, tensor<1xcomplex<f32>>) {
  %row = chlo.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %column = stablehlo.constant dense<[[10.0], [20.0]]> : tensor<2x1xf32>
  %0 = chlo.broadcast_add %row, %column : (tensor<2xf32>, tensor<2x1xf32>) -> tensor<2x2xf32>
  %limits = stablehlo.constant dense<[11.0, 30.0]> : tensor<2xf32>
  %1 = chlo.broadcast_compare %0, %limits {
    broadcast_dimensions = array<i64: 0>, comparison_direction = #chlo<comparison_direction LE>
  } : (tensor<2x2xf32>, tensor<2xf32>) -> tensor<2x2xi1>
  %infinities = stablehlo.constant dense<[0xFF800000, 0x7F800000]> : tensor<2xf32>
  %2 = chlo.is_neg_inf %infinities : tensor<2xf32> -> tensor<2xi1>
  %z = stablehlo.constant dense<(3.0, 4.0)> : tensor<1xcomplex<f32>>
  %3 = chlo.square %z : tensor<1xcomplex<f32>> -> tensor<1xcomplex<f32>>
  %4 = chlo.conj %z : tensor<1xcomplex<f32>> -> tensor<1xcomplex<f32>>
  %5 = "chlo.constant_like"(%row) {value = 2.5 : f32} : (tensor<2xf32>) -> tensor<2xf32>
  %origin = stablehlo.subtract %z, %z : tensor<1xcomplex<f32>>
  %6 = chlo.atan %origin : tensor<1xcomplex<f32>> -> tensor<1xcomplex<f32>>
  %7 = "chlo.constant_like"(%z) {value = #complex.number<:f32 1.0, -2.0> : complex<f32>}
    : (tensor<1xcomplex<f32>>) -> tensor<1xcomplex<f32>>
  return %0, %1, %2, %3, %4, %5, %6, %7 : tensor<2x2xf32>, tensor<2x2xi1>, tensor<2xi1>, tensor<1xcomplex<f32>>,
    tensor<1xcomplex<f32>>, tensor<2xf32>, tensor<1xcomplex<f32>>, tensor<1xcomplex<f32>>
}
// -----
// Composites, and ops that were serialised as calls.
// gives: [[-1, -3], [1], [3], 5]
module {
  func.func private @declared(tensor<f32>) -> tensor<f32>
  func.func @main() -> (tensor<2xf32>, tensor<1xi32>, tensor<1xf32>, tensor<ui4>) {
    %x = stablehlo.constant dense_resource<weights> : tensor<2xf32>
    %0 = stablehlo.composite "my.negate" %x {decomposition = @"negate it"} : (tensor<2xf32>) -> tensor<2xf32>
    %1:2 = stablehlo.composite "chlo.top_k" %x {composite_attributes = {k = 1 : i64}, decomposition = @declared}
      : (tensor<2xf32>) -> (tensor<1xf32>, tensor<1xi32>)
    %2:2 = stablehlo.custom_call @mhlo.topk(%x) {mhlo.attributes = {k = 1 : i64, largest = true}, mhlo.version = 1 : i64}
      : (tensor<2xf32>) -> (tensor<1xf32>, tensor<1xi32>)
    %bits = stablehlo.constant dense<[true, false, true, false]> : tensor<4xi1>
    %3 = stablehlo.bitcast_convert %bits : (tensor<4xi1>) -> tensor<ui4>
    return %0, %1#1, %2#0, %3 : tensor<2xf32>, tensor<1xi32>, tensor<1xf32>, tensor<ui4>
  }
  func.func private @"negate it"(%x: tensor<2xf32> loc("x")) -> tensor<2xf32> {
    %0 = stablehlo.negate %x : tensor<2xf32> loc(fused["a"("f.py":1:2), callsite(unknown at "g.py":3:4 to :9)])
    return %0 : tensor<2xf32>
  }
}
{-#
  dialect_resources: { builtin: { weights: "0x040000000000803F00004040" } }
#-}
// -----
// Shardings and a collective, on one device.
// gives: [[-1, -2]]
module attributes {mhlo.num_partitions = 1 : i32} {
  sdy.mesh @mesh = <["x"=1]>
  func.func @main() -> (tensor<2xi32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}) {
    %x = sdy.constant dense<[1, 2]> : tensor<2xi32>
    %0 = sdy.sharding_constraint %x <@mesh, [{"x", ?}]> : tensor<2xi32>
    sdy.sharding_group %0 group_id=0 : tensor<2xi32>
    %1 = sdy.manual_computation(%0) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>] manual_axes={"x"}
        (%shard: tensor<2xi32>) {
      %all = "stablehlo.all_gather"(%shard) {all_gather_dim = 0, replica_groups = dense<0> : tensor<1x1xi64>}
        : (tensor<2xi32>) -> tensor<2xi32>
      %negated = stablehlo.negate %all {mhlo.sharding = "{replicated}"} : tensor<2xi32>
      sdy.return %negated : tensor<2xi32>
    } : (tensor<2xi32>) -> tensor<2xi32>
    return %1 : tensor<2xi32>
  }
}
