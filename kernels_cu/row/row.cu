// Ops that reduce each row to a few statistics and then make the row's outputs from them (row/op.cuh).
//
// A team holds a chunk of its row in registers. A row that fits one chunk (up to 32 KiB) is read once. A
// longer row is read again for the outputs in reverse order, since the last chunk is still in registers and
// its neighbours are in L2. If there are only a few long rows, they are split across blocks, in two launches.
// A launch can save the statistics. A later one that resumes from them reads each row only once.
#include "row/output.cuh"

namespace cupyops {

constexpr int kMaxRowThreads = 512;

enum class Pass {
  kResident,      // the row is one chunk
  kLooped,        // one team loops over the row's chunks
  kReduceSplits,  // writes each split's partial Stats
  kFinishSplits,  // merges the partial Stats and writes the outputs
  kResumed,       // loads saved Stats and writes the outputs
};

// The kernel's arrays. Slots before kValue have one value per element, and the others one per row.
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
  i64 peel;  // whether to align packs to the first output's 16-byte boundaries, or without one to x's
  Extent blocks_per_split;
  i64 chunks_per_split;
  i64 splits;
  i64 integer;
  SumParams sums;
  i64 column_strides[kValue];
  Strides<Axes> strides[kSlots];
};

// The row's value and its grad_output are both divided by `divisor`. A bound of 0 blocks leaves ptxas to
// guess the occupancy. In double it aims too high, and spills.
template <class Op, class C, Pass kPass, int N, int U, bool Ragged, int Axes, class X, class Y, class Z,
          class Weight, class Bias, class Out0, class Out1, class Out2, class Value, class Grad,
          class Divisor, class Label, class Saved>
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(C) == 8 ? 1 : 0)
    rows(const __grid_constant__ RowParams<Axes> params, X* x, Y* y, Z* z, Weight* weight, Bias* bias,
         Out0* out0, Out1* out1, Out2* out2, Value* value, const Grad* grad, const Divisor* divisor,
         const Label* label, Saved* saved, typename Op::Stats* partials, C grad_factor, C parameter0,
         C parameter1) {
  using Stats = typename Op::Stats;
  using RowChunk = Chunk<C, N, U, Ragged, X, Y, Z, Weight, Bias>;
  constexpr bool kSums = kSummed<Out0> || kSummed<Out1> || kSummed<Out2>;
  constexpr bool kReadsForStats = kPass <= Pass::kReduceSplits;
  // Running sums leave room for one block on a multiprocessor, so no other block hides this one's loads. The
  // registers suffice for a second row only with whole packs, 32-bit arithmetic and one axis of rows.
  constexpr bool kLoadsAhead = kSums && Op::kMayLoadAhead && !Ragged && N > 1 && sizeof(C) == 4 && Axes == 1;
  const Team team = params.team;
  const i64 split = kPass >= Pass::kReduceSplits ? params.blocks_per_split.quotient(blockIdx.x) : 0;
  const i64 team_number =
      (blockIdx.x - split * params.blocks_per_split.size) * team.per_block() + team.number();
  const int chunks = kPass == Pass::kResident || kPass == Pass::kResumed ? 1 : params.chunks_per_split;
  const ThreadColumns<N> columns{(split * chunks * U * team.size() + team.member()) * N, team.size() * N,
                                 params.length};

  extern __shared__ uint4 team_memory[];
  u8* shared = reinterpret_cast<u8*>(team_memory) + params.sums.shared_offset;
  Output<Out0, C, N, U, Ragged> output0(shared);
  Output<Out1, C, N, U, Ragged> output1(shared);
  Output<Out2, C, N, U, Ragged> output2(shared);

  Index<Axes> index;
  const auto at = [&](auto* array, Slot slot) { return array + params.strides[slot].offset(index); };

  // Points `at` to a row, and tells whether there is one. A team without a row passes -1.
  const auto locate = [&](i64 number) {
    index = params.rows.unravel(max(number, 0ll));
    return number >= 0 && index[0] < params.rows.extents[0].size;
  };
  const auto located_chunk = [&](bool inside) {
    return RowChunk{{columns.first, columns.gap, inside ? columns.length : -N},
                    {{at(x, kX), params.column_strides[kX]}},
                    {{at(y, kY), params.column_strides[kY]}},
                    {{at(z, kZ), params.column_strides[kZ]}},
                    {at(weight, kWeight), params.column_strides[kWeight]},
                    {at(bias, kBias), params.column_strides[kBias]}};
  };

  // Processes one row, whose packs are already in `loaded` if kLoadsAhead. The whole block must call it.
  const auto visit = [&](i64 number, const RowChunk* loaded = nullptr) {
    const bool inside = locate(number);

    Row<C> row{number, params.length, {parameter0, parameter1}, params.integer, grad_factor};
    C inverse_divisor = 1;
    if constexpr (kPresent<Divisor>) {
      inverse_divisor = inside ? 1 / C(*at(divisor, kDivisor)) : 0;
      row.grad *= inverse_divisor;
    }
    if constexpr (kPresent<Grad>) row.grad *= inside ? C(*at(grad, kGrad)) : 0;
    if constexpr (kPresent<Label>) {
      const Compute<Label> target = inside ? Compute<Label>(*at(label, kLabel)) : Compute<Label>();
      row.sign = target > 0 ? 1 : target == target ? -1 : not_a_number<C>();
      row.label = kSame<Label, u64> ? min(u64(target), ~0ull >> 1) : i64(target);
    }
    const Op op(row);

    RowChunk chunk = located_chunk(inside);
    if (Ragged && params.peel) {
      if constexpr (kPresent<Out0> && !kSummed<Out0>) {
        chunk.columns = chunk.columns.moved(-Pack<Out0, N>::head(at(out0, kOut0)));
      } else {
        chunk.columns = chunk.columns.moved(-Pack<X, N>::head(at(x, kX)));
      }
    }
    const auto load = [&] {
      if constexpr (kLoadsAhead) {
        chunk.take_packs(*loaded);
      } else if (op.reads_row()) {
        chunk.load(op.padding());
      }
    };
    const auto partial = [&](i64 split_index) {
      return partials + split_index * params.blocks_per_split.size * team.per_block() + number;
    };

    Stats stats{};
    if constexpr (kPass == Pass::kResumed) {
      if (kPresent<Saved> && inside) stats = *reinterpret_cast<const Stats*>(at(saved, kSaved));
    } else {
      if constexpr (kReadsForStats) {
#pragma unroll 1
        for (int done = 0; done < chunks; ++done) {
          if (done > 0) chunk.advance(1);
          load();
          stats = kPass == Pass::kResident ? op.local_stats(chunk) : op.merge(stats, op.local_stats(chunk));
        }
      } else {
        for (int other = team.member(); inside && other < params.splits; other += team.size()) {
          stats = op.merge(stats, *partial(other));
        }
        chunk.advance(chunks - 1);
      }
      stats = team.reduce(stats, [&](const Stats& a, const Stats& b) { return op.merge(a, b); });
      // The next row reuses Team's scratch.
      if (kSums && team.size() * team.spacing() > kWarp) __syncthreads();
    }

    const bool writes_row = inside && team.member() == 0;
    if constexpr (kPass == Pass::kReduceSplits) {
      if (writes_row) *partial(split) = stats;
    } else {
      const auto result = op.finish(stats);
      if (kPass != Pass::kResumed && writes_row && split == 0) {
        if constexpr (kPresent<Value>) *at(value, kValue) = Value(result.value * inverse_divisor);
        if constexpr (kPresent<Saved>) *reinterpret_cast<Stats*>(at(saved, kSaved)) = stats;
      }
      if constexpr (kPresent<Out0> || kPresent<Out1> || kPresent<Out2>) {
#pragma unroll 1
        for (int done = 0; done < chunks; ++done, chunk.advance(-1)) {
          if (done > 0 || !kReadsForStats) load();
          chunk.map(result, [&](int u, const Values<Values<C, 3>, N>& results) {
            output0.put(at(out0, kOut0), params.column_strides[kOut0], chunk.columns, u, column(results, 0));
            output1.put(at(out1, kOut1), params.column_strides[kOut1], chunk.columns, u, column(results, 1));
            output2.put(at(out2, kOut2), params.column_strides[kOut2], chunk.columns, u, column(results, 2));
          });
        }
      }
    }
  };

  if constexpr (kSums) {
    const TeamRows team_rows(params.sums, team_number);
    const auto row_at = [&](int step) { return team_rows.row(params.sums, step); };
    if constexpr (kLoadsAhead) {
      const auto start_loading = [&](int step) {
        RowChunk chunk = located_chunk(locate(row_at(step)));
        chunk.load(Op::padding());
        return chunk;
      };
      RowChunk next = start_loading(0);
#pragma unroll 1
      for (int step = 0; step < params.sums.steps; ++step) {
        const RowChunk loaded = next;
        next = start_loading(step + 1);
        visit(row_at(step), &loaded);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < params.sums.steps; ++step) visit(row_at(step));
    }
    index = params.rows.unravel(team_rows.group * params.sums.rows_per_group);
    output0.finish(params.sums, team, team_rows, split, at(out0, kOut0), params.column_strides[kOut0],
                   columns);
    output1.finish(params.sums, team, team_rows, split, at(out1, kOut1), params.column_strides[kOut1],
                   columns);
    output2.finish(params.sums, team, team_rows, split, at(out2, kOut2), params.column_strides[kOut2],
                   columns);
  } else {
    visit(team_number);
  }
}

}  // namespace cupyops
