// Ops that reduce each row to a few statistics and then make the row's outputs from them (row/op.cuh).
//
// A team holds a chunk of its row in registers. A row of one chunk, which is up to 32 KiB, is read once.
// A longer row is read again for the outputs, last chunk first, since that is still in registers and its
// neighbours in L2. Few long rows are cut into splits, in two launches. A launch can save the statistics,
// and a later one that resumes from them reads the row once, a chunk for each team.
#include "row/output.cuh"

namespace cupyops {

constexpr int kMaxRowThreads = 512;

enum class Pass { kResident, kLooped, kGatherSplits, kFinishSplits, kResumed };

// The arrays that run along the row, then those with one value, or one Stats, for each row.
enum Slot {
  kX,
  kY,
  kZ,
  kWeight,
  kBias,
  kOut0,
  kOut1,
  kOut2,
  kValue,
  kGrad,
  kDivisor,
  kLabel,
  kSaved,
  kSlots
};

template <int Axes>
struct RowParams {
  Shape<Axes> rows;
  Team team;
  i64 length;
  i64 peel;  // whether packs are cut at the 16-byte boundaries of the first output, or else of x
  Extent blocks_per_split;
  i64 chunks_per_split;
  i64 splits;
  i64 integer;
  SumParams sums;
  i64 steps[kValue];  // along the row
  Strides<Axes> strides[kSlots];
};

// The row's value and its incoming gradient are both divided by `divisor`.
template <class Op, class C, Pass kPass, int N, int U, bool Ragged, int Axes, class X, class Y, class Z,
          class Weight, class Bias, class Out0, class Out1, class Out2, class Value, class Grad,
          class Divisor, class Label, class Saved>
__global__ void __launch_bounds__(kMaxRowThreads)
    rows(const __grid_constant__ RowParams<Axes> params, X* x, Y* y, Z* z, Weight* weight, Bias* bias,
         Out0* out0, Out1* out1, Out2* out2, Value* value, const Grad* grad, const Divisor* divisor,
         const Label* label, Saved* saved, typename Op::Stats* partials, C grad_factor, C parameter0,
         C parameter1) {
  using Stats = typename Op::Stats;
  constexpr bool kSums = kSummed<Out0> || kSummed<Out1> || kSummed<Out2>;
  constexpr bool kGathers = kPass <= Pass::kGatherSplits;
  const Team team = params.team;
  const i64 split = kPass >= Pass::kGatherSplits ? params.blocks_per_split.quotient(blockIdx.x) : 0;
  const i64 team_number =
      (blockIdx.x - split * params.blocks_per_split.size) * team.per_block() + team.number();
  const int chunks = kPass == Pass::kResident || kPass == Pass::kResumed ? 1 : params.chunks_per_split;
  const Columns<N> columns{(split * chunks * U * team.size() + team.member()) * N, team.size() * N,
                           params.length};

  extern __shared__ uint4 team_memory[];
  u8* shared = reinterpret_cast<u8*>(team_memory) + params.sums.shared_offset;
  Output<Out0, C, N, U, Ragged> output0(shared);
  Output<Out1, C, N, U, Ragged> output1(shared);
  Output<Out2, C, N, U, Ragged> output2(shared);

  Index<Axes> index;
  const auto at = [&](auto* array, Slot slot) { return array + params.strides[slot].offset(index); };

  // The whole block calls it. A team without a row gives the number -1.
  const auto visit = [&](i64 number) {
    index = params.rows.unravel(max(number, 0ll));
    const bool inside = number >= 0 && index[0] < params.rows.extents[0].size;

    Row<C> row{number, params.length, {parameter0, parameter1}, params.integer, grad_factor};
    C share_of_value = 1;
    if constexpr (kPresent<Divisor>) row.grad *= share_of_value = inside ? 1 / C(*at(divisor, kDivisor)) : 0;
    if constexpr (kPresent<Grad>) row.grad *= inside ? C(*at(grad, kGrad)) : 0;
    if constexpr (kPresent<Label>) {
      const Compute<Label> target = inside ? Compute<Label>(*at(label, kLabel)) : Compute<Label>();
      row.sign = target > 0 ? 1 : target == target ? -1 : not_a_number<C>();
      row.label = kSame<Label, u64> ? min(u64(target), ~0ull >> 1) : i64(target);
    }
    const Op op(row);

    Chunk<C, N, U, Ragged, X, Y, Z, Weight, Bias> chunk{
        {columns.first, columns.gap, inside ? columns.length : -N},
        {{at(x, kX), params.steps[kX]}},
        {{at(y, kY), params.steps[kY]}},
        {{at(z, kZ), params.steps[kZ]}},
        {at(weight, kWeight), params.steps[kWeight]},
        {at(bias, kBias), params.steps[kBias]}};
    if (Ragged && params.peel) {
      if constexpr (kPresent<Out0> && !kSummed<Out0>) {
        chunk.columns = chunk.columns.moved(-Pack<Out0, N>::head(at(out0, kOut0)));
      } else {
        chunk.columns = chunk.columns.moved(-Pack<X, N>::head(at(x, kX)));
      }
    }
    const auto load = [&] {
      if (op.reads_row()) chunk.load(op.padding());
    };
    const auto partial = [&](i64 of_split) {
      return partials + of_split * params.blocks_per_split.size * team.per_block() + number;
    };

    Stats stats{};
    if constexpr (kPass == Pass::kResumed) {
      if (kPresent<Saved> && inside) stats = *reinterpret_cast<const Stats*>(at(saved, kSaved));
    } else {
      if constexpr (kGathers) {
#pragma unroll 1
        for (int done = 0; done < chunks; ++done) {
          if (done > 0) chunk.advance(1);
          load();
          stats = kPass == Pass::kResident ? op.gather(chunk) : op.merge(stats, op.gather(chunk));
        }
      } else {
        for (int other = team.member(); inside && other < params.splits; other += team.size()) {
          stats = op.merge(stats, *partial(other));
        }
        chunk.advance(chunks - 1);
      }
      stats = team.reduce(stats, [&](const Stats& a, const Stats& b) { return op.merge(a, b); });
      // The next row reuses Team's memory.
      if (kSums && team.size() * team.spacing() > kWarp) __syncthreads();
    }

    const bool speaks_for_row = inside && team.member() == 0;
    if constexpr (kPass == Pass::kGatherSplits) {
      if (speaks_for_row) *partial(split) = stats;
    } else {
      const auto result = op.finish(stats);
      if (kPass != Pass::kResumed && speaks_for_row && split == 0) {
        if constexpr (kPresent<Value>) *at(value, kValue) = Value(result.value * share_of_value);
        if constexpr (kPresent<Saved>) *reinterpret_cast<Stats*>(at(saved, kSaved)) = stats;
      }
      if constexpr (kPresent<Out0> || kPresent<Out1> || kPresent<Out2>) {
#pragma unroll 1
        for (int done = 0; done < chunks; ++done, chunk.advance(-1)) {
          if (done > 0 || !kGathers) load();
          chunk.map(result, [&](int u, const Values<Values<C, 3>, N>& results) {
            output0.put(at(out0, kOut0), params.steps[kOut0], chunk.columns, u, column(results, 0));
            output1.put(at(out1, kOut1), params.steps[kOut1], chunk.columns, u, column(results, 1));
            output2.put(at(out2, kOut2), params.steps[kOut2], chunk.columns, u, column(results, 2));
          });
        }
      }
    }
  };

  if constexpr (kSums) {
    const Share share(params.sums, team_number);
#pragma unroll 1
    for (int step = 0; step < params.sums.steps; ++step) visit(share.row(params.sums, step));
    index = params.rows.unravel(share.group * params.sums.rows_per_group);
    output0.finish(params.sums, team, share, split, at(out0, kOut0), params.steps[kOut0], columns);
    output1.finish(params.sums, team, share, split, at(out1, kOut1), params.steps[kOut1], columns);
    output2.finish(params.sums, team, share, split, at(out2, kOut2), params.steps[kOut2], columns);
  } else {
    visit(team_number);
  }
}

}  // namespace cupyops
