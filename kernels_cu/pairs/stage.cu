// Copies the inputs into the table: one type, dense, padded with zeros to whole packs. A team takes a row.
#include "common/team.cuh"
#include "pairs/operands.cuh"

namespace cupyops {

constexpr int kStageThreads = 256;

struct StageParams {
  Table table;
  Team team;
  i64 width, normalize;
  Matrices inputs;
  Operand ids[kMaxInputs];
  Operand targets;
  i64 target_rows;  // how many rows a target may choose from
  Operand scale, bias;
  i64 scale_is_temperature;
  i64 first_row;     // the row of the table that `rows` starts with
  i64 with_scalars;  // else this is a later window
};

template <class T, class C>
__device__ void start_table_stats(RowStats<C> stats, C scale, C bias, bool is_temperature) {
  if (is_temperature) scale = scale > 0 && scale <= kLargest<C> ? 1 / scale : not_a_number<C>();
  stats->scale = scale, stats->bias = bias, stats->scale_log2 = scale * kLog2E<C>;
  stats->side_descales[0] = stats->side_descales[1] = 1;
  stats->boost = kSame<T, f16> ? kMaxBoost : 1;
  stats->counted = 0;
}

// Without targets, a row with a term and the row opposite it are partners.
__device__ int opposite_partner(const Table& table, int row) {
  const int opposite = table.opposite(row);
  return opposite != row && (table.term_of(row) >= 0 || table.term_of(opposite) >= 0) ? opposite : kNoRow;
}

// X is the inputs' common type, and T the table's: the same, or float16 for float at precision="high".
// A null `scale` or `bias` stands for the host's value. `targets` and any ids may be null.
template <class X, class T, class C = Compute<T>>
__global__ void __launch_bounds__(kStageThreads, 4)  // left to guess, ptxas aims higher and spills
    stage_rows(const __grid_constant__ StageParams params, void* input0, void* input1, void* input2,
               void* ids0, void* ids1, void* ids2, void* targets, void* scale, void* bias, C host_scale,
               C host_bias, T* rows, RowStats<C> stats, i64* ids) {
  constexpr int N = kPackItems<T>;
  if (blockIdx.x == 0 && threadIdx.x == 0 && params.with_scalars) {
    start_table_stats<T>(stats, scale ? params.scale.read<C>(scale) : host_scale,
                         bias ? params.bias.read<C>(bias) : host_bias, params.scale_is_temperature);
  }
  const Table& table = params.table;
  const Team team = params.team;
  const auto place = params.inputs.place(team.number_in_grid());
  const Matrix input = params.inputs.at[place.matrix];
  void* const data = place.pick(input0, input1, input2);
  const i64 first = team.member() * N, step = team.size() * N, end = place.inside ? table.pitch : 0;

  C squares = 0;
  Values<C, N> values;
  i64 column = first;
#pragma unroll 1
  for (; column < end; column += step) {
    values = input.load<X, N>(data, place.row, column, params.width);
    C part = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) part = fma(values[i], values[i], part);
    squares += part;
  }
  squares = team.sum(squares);
  // Either way squares that overflow give NaN: this row's products could be -inf, the mark of a masked pair.
  const C inverse_length = InverseNorm<C>(squares, kNormEps<C>).value;
  const C inverse_norm = params.normalize ? inverse_length : fma(C(0), squares, C(1));
  // A row that is rounded is brought into float16's range, normalised or not.
  const C power = binade(kSame<X, T> ? inverse_norm : inverse_length);
  const int row = input.first_in_table + (place.row << int(table.interleaved));

  // Backwards, since the last pack is still in registers.
#pragma unroll 1
  for (bool held = true; (column -= step) >= first; held = false) {
    if (!held) values = input.load<X, N>(data, place.row, column, params.width);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= power;
    Pack<T>::rounded(values).store(rows + (row - params.first_row) * table.pitch + column);
  }
  if (!place.inside || team.member() != 0) return;
  stats.at(table, stats.kDescale, row) = inverse_norm / power;
  stats.at(table, stats.kInverseNorm, row) = inverse_norm;

  // An anchor with a target has that row for its partner, and that row's id.
  const bool aims = targets && place.matrix == 0;
  const i64 index = aims ? params.targets.read_id(targets, place.row) : place.row;
  const bool bad = aims && u64(index) >= u64(params.target_rows);
  stats.partner(table, row) = !targets       ? opposite_partner(table, row)
                              : aims && !bad ? table.distance + index
                                             : kNoRow;
  if (ids) {
    const void* given = place.pick(ids0, ids1, ids2);
    ids[row] = given && !bad ? params.ids[place.matrix].read_id(given, index) : 0;
  }
}

}  // namespace cupyops
