// Ops that reduce each row to a few statistics and then make the row's outputs from them (row/op.cuh).
//
// A team holds a chunk of its row in registers, U packs for each member. A row of one chunk, which is up
// to 32 KiB, is read once. A longer row is read again for the outputs, last chunk first, since that is
// still in registers and its neighbours in L2. Few long rows are cut into splits, in two launches.
#include "common/indexing.cuh"
#include "common/pack.cuh"
#include "common/team.cuh"
#include "row/op.cuh"

namespace cupyops {

constexpr int kMaxRowThreads = 512;

enum class Pass { kResident, kLooped, kGatherSplits, kFinishSplits };

// The arrays that run along the row, then those with one value for each row.
enum Slot { kX, kY, kZ, kOut0, kOut1, kOut2, kValue, kGrad, kLabel, kSlots };

template <int Axes>
struct RowParams {
  Shape<Axes> rows;
  Team team;
  i64 length;
  i64 peel;              // whether packs are cut at the 16-byte boundaries of the first output, or else of x
  i64 chunks_per_split;  // blockIdx.y is the split
  i64 splits;
  i64 steps[kValue];  // along the row
  Strides<Axes> strides[kSlots];
};

// The columns of the chunk that a thread holds.
template <int N, int U, bool Ragged>
struct Columns {
  i64 first;  // of pack 0
  int gap;    // between packs
  i64 length;

  __device__ i64 of(int u) const { return first + u * gap; }
  __device__ bool any(int u) const { return of(u) < length; }
  __device__ Span<N> span(int u) const { return Span<N>::of(of(u), length); }
};

// One input's or output's part of a row.
template <class T, int N, int U, bool Ragged>
struct Line {
  T* row;
  i64 step;
  Pack<T, N> packs[U];

  __device__ T* address(i64 column) const { return row + (Ragged || N == 1 ? column * step : column); }

  __device__ void load(const Columns<N, U, Ragged>& columns, T padding) {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (!columns.any(u)) continue;
      const T* first = address(columns.of(u));
      packs[u] = Ragged ? Pack<T, N>::load(first, columns.span(u), step, padding) : Pack<T, N>::load(first);
    }
  }

  __device__ Compute<T> item(int u, int i) const { return packs[u][i]; }

  template <class C>
  __device__ void store(const Columns<N, U, Ragged>& columns, int u, const Values<C, N>& values) const {
    const auto pack = Pack<T, N>::rounded(values);
    Ragged ? pack.store(address(columns.of(u)), columns.span(u), step) : pack.store(address(columns.of(u)));
  }
};

template <int N, int U, bool Ragged>
struct Line<Absent, N, U, Ragged> {
  Absent* row;
  i64 step;

  __device__ void load(const Columns<N, U, Ragged>&, Absent) {}
  __device__ float item(int, int) const { return 0; }
  template <class C>
  __device__ void store(const Columns<N, U, Ragged>&, int, const Values<C, N>&) const {}
};

template <class C, int N, int U, bool Ragged, class X, class Y, class Z>
struct Chunk {
  Line<X, N, U, Ragged> x;
  Line<Y, N, U, Ragged> y;
  Line<Z, N, U, Ragged> z;
  Columns<N, U, Ragged> columns;

  __device__ void load(C padding) {
    x.load(columns, X(padding));
    y.load(columns, Y());
    z.load(columns, Z());
  }

  __device__ void advance(int chunks) { columns.first += chunks * U * columns.gap; }

  __device__ Element<C> element(int u, int i) const {
    return {C(x.item(u, i)), C(y.item(u, i)), C(z.item(u, i)), columns.of(u) + i};
  }

  template <class Visit>
  __device__ void each(const Visit& visit) const {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (!columns.any(u)) continue;
#pragma unroll
      for (int i = 0; i < N; ++i) visit(element(u, i));
    }
  }

  template <class Result, class Out0, class Out1, class Out2>
  __device__ void store(const Result& result, const Out0& out0, const Out1& out1, const Out2& out2) const {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (!columns.any(u)) continue;
      Values<Values<C, 3>, N> outputs;
#pragma unroll
      for (int i = 0; i < N; ++i) outputs[i] = result(element(u, i));
      out0.store(columns, u, column(outputs, 0));
      out1.store(columns, u, column(outputs, 1));
      out2.store(columns, u, column(outputs, 2));
    }
  }
};

template <class Op, class C, Pass kPass, int N, int U, bool Ragged, int Axes, class X, class Y, class Z,
          class Out0, class Out1, class Out2, class Value, class Grad, class Label>
__global__ void __launch_bounds__(kMaxRowThreads)
    rows(const __grid_constant__ RowParams<Axes> params, X* x, Y* y, Z* z, Out0* out0, Out1* out1, Out2* out2,
         Value* value, const Grad* grad, const Label* label, typename Op::Stats* partials, C grad_factor,
         C parameter0, C parameter1) {
  using Stats = typename Op::Stats;
  const Team team = params.team;
  Row<C> row{i64(blockIdx.x) * team.per_block() + team.number(), {parameter0, parameter1}, grad_factor};
  const Index<Axes> index = params.rows.unravel(row.number);
  const bool inside = index[0] < params.rows.extents[0].size;
  const auto at = [&](auto* array, Slot slot) { return array + params.strides[slot].offset(index); };

  Chunk<C, N, U, Ragged, X, Y, Z> chunk{
      {at(x, kX), params.steps[kX]}, {at(y, kY), params.steps[kY]}, {at(z, kZ), params.steps[kZ]}};
  chunk.columns = {team.member() * N, team.size() * N, inside ? params.length : -N};
  if (Ragged && params.peel) {
    using Leader = Choose<kPresent<Out0>, Out0, X>;
    const void* leader = kPresent<Out0> ? (void*)at(out0, kOut0) : (void*)at(x, kX);
    chunk.columns.first -= Pack<Leader, N>::head(static_cast<const Leader*>(leader));
  }
  const int chunks = kPass == Pass::kResident ? 1 : params.chunks_per_split;
  if (kPass >= Pass::kGatherSplits) chunk.columns.first += i64(blockIdx.y) * chunks * U * chunk.columns.gap;
  const auto partial = [&](i64 split) {
    return partials + split * gridDim.x * team.per_block() + row.number;
  };

  if constexpr (kPresent<Grad>) {
    if (inside) row.grad *= C(*at(grad, kGrad));
  }
  if constexpr (kPresent<Label>) {
    const Compute<Label> target = inside ? Compute<Label>(*at(label, kLabel)) : Compute<Label>();
    row.label = target > 0 ? 1 : target == target ? -1 : not_a_number<C>();
  }
  const Op op(row);

  Stats stats{};
  if constexpr (kPass == Pass::kFinishSplits) {
    for (int split = team.member(); inside && split < params.splits; split += team.size()) {
      stats = op.merge(stats, *partial(split));
    }
    chunk.advance(chunks - 1);
  } else {
#pragma unroll 1
    for (int done = 0; done < chunks; ++done) {
      if (done > 0) chunk.advance(1);
      chunk.load(op.padding());
      stats = kPass == Pass::kResident ? op.gather(chunk) : op.merge(stats, op.gather(chunk));
    }
  }
  stats = team.reduce(stats, [&](const Stats& a, const Stats& b) { return op.merge(a, b); });

  const bool speaks_for_row = inside && team.member() == 0;
  if constexpr (kPass == Pass::kGatherSplits) {
    if (speaks_for_row) *partial(blockIdx.y) = stats;
  } else {
    const auto result = op.finish(stats);
    if constexpr (kPresent<Value>) {
      if (speaks_for_row && blockIdx.y == 0) *at(value, kValue) = Value(result.value);
    }
    if constexpr (kPresent<Out0> || kPresent<Out1> || kPresent<Out2>) {
#pragma unroll 1
      for (int done = 0; done < chunks; ++done, chunk.advance(-1)) {
        if (done > 0 || kPass == Pass::kFinishSplits) chunk.load(op.padding());
        chunk.store(result, Line<Out0, N, U, Ragged>{at(out0, kOut0), params.steps[kOut0]},
                    Line<Out1, N, U, Ragged>{at(out1, kOut1), params.steps[kOut1]},
                    Line<Out2, N, U, Ragged>{at(out2, kOut2), params.steps[kOut2]});
      }
    }
  }
}

}  // namespace cupyops
