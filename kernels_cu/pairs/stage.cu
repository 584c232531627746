// Copies the inputs into the table: one type, dense, padded with zeros to whole packs. A team takes a row.
#include "common/team.cuh"
#include "pairs/operands.cuh"
#include "pairs/table.cuh"

namespace cupyops {

constexpr int kStageThreads = 256;

struct StageWalk {
  Table table;
  Team team;
  i64 width, normalize;
  Matrices inputs;
  Operand ids[kMaxInputs];
  Operand scale, bias;
  i64 scale_is_temperature;
};

template <class C>
__device__ void stage_parameters(Facts<C> facts, C scale, C bias, bool is_temperature) {
  if (is_temperature) scale = scale > 0 && scale <= kLargest<C> ? 1 / scale : not_a_number<C>();
  facts.scale() = scale, facts.bias() = bias;
  facts.gain() = copysign(maximum(fabs(scale) * kLog2E<C>, C(1e-30)), scale);
}

// A null `scale` or `bias` stands for the host's value.
template <class T, class C = Compute<T>>
__global__ void __launch_bounds__(kStageThreads, 4)  // left to guess, ptxas aims higher and spills
    stage_rows(const __grid_constant__ StageWalk walk, void* input0, void* input1, void* input2, void* ids0,
               void* ids1, void* ids2, void* scale, void* bias, C host_scale, C host_bias, T* rows, i64* ids,
               Facts<C> facts) {
  constexpr int N = kPackItems<T>;
  constexpr C kEps = 1e-8;
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    stage_parameters(facts, scale ? walk.scale.read<C>(scale) : host_scale,
                     bias ? walk.bias.read<C>(bias) : host_bias, walk.scale_is_temperature);
  }
  const Table& table = walk.table;
  const Team team = walk.team;
  const auto place = walk.inputs.place(i64(blockIdx.x) * team.per_block() + team.number());
  const Matrix input = walk.inputs.at[place.matrix];
  void* const data = place.pick(input0, input1, input2);
  const i64 first = team.member() * N, step = team.size() * N, end = place.inside ? table.pitch : 0;

  C squares = 0;
  Values<C, N> values;
  i64 column = first;
#pragma unroll 1
  for (; column < end; column += step) {
    values = input.load<T, N>(data, place.row, column, walk.width);
    C part = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) part = fma(values[i], values[i], part);
    squares += part;
  }
  squares = team.reduce(squares, [](C a, C b) { return a + b; });
  // Either way squares that overflow give NaN: this row's products could be -inf, the mark of a masked pair.
  const InverseNorm<C> inverse(walk.normalize ? squares : fma(C(0), squares, C(1)), kEps);
  const C power = binade(inverse.value);
  const int row = input.first_in_table + (place.row << int(table.interleaved));

  // Backwards, since the last pack is still in registers.
#pragma unroll 1
  for (bool held = true; (column -= step) >= first; held = false) {
    if (!held) values = input.load<T, N>(data, place.row, column, walk.width);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= power;
    Pack<T>::rounded(values).store(rows + row * table.pitch + column);
  }
  if (!place.inside || team.member() != 0) return;
  facts.at(table, facts.kUnit, row) = inverse.value / power;
  facts.at(table, facts.kInverseNorm, row) = inverse.for_gradient;
  if (ids) {
    const void* given = place.pick(ids0, ids1, ids2);
    ids[row] = given ? walk.ids[place.matrix].read_id(given, place.row) : 0;
  }
}

}  // namespace cupyops
