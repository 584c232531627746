// Reductions over any axes, in an order that depends only on the layout and the device.
//
// The input's axes are sorted into kept and reduced ones; which kind is densest picks the kernel. Where
// outputs are too few to fill the device, the reduced positions are cut into splits, each block writes a
// partial result, and a second launch of these same kernels merges them.
#include "common/indexing.cuh"
#include "common/pack.cuh"
#include "reduce/reducers.cuh"
#include "common/team.cuh"

namespace cupyops {

constexpr int kReduceThreads = 256;

template <int Kept, int Reduced>
struct ReduceParams {
  Shape<Kept> kept;  // the densest axis, the last of one of these two, counts packs
  Shape<Reduced> reduced;
  Strides<Kept> kept_strides;
  Strides<Reduced> reduced_strides;
  Strides<Kept> out_strides;
  Team team;
  i64 length;               // of the last reduced axis, in elements
  i64 positions;            // in `reduced`
  i64 positions_per_split;  // blockIdx.x says which split a block takes
  Extent blocks_per_split;
  i64 out_split_stride;
  i64 divisor;
};

// The part of the work that falls to this thread's team.
template <int Kept>
struct Share {
  Index<Kept> index;
  bool writes;
  i64 begin, end;  // this member's first reduced position, and the split's end
  i64 out_offset;

  template <int Reduced>
  __device__ explicit Share(const ReduceParams<Kept, Reduced>& params) {
    const i64 split = params.blocks_per_split.quotient(blockIdx.x);
    const i64 block = blockIdx.x - split * params.blocks_per_split.size;
    index = params.kept.unravel(block * params.team.per_block() + params.team.number());
    const bool inside = index[0] < params.kept.extents[0].size;
    writes = inside && params.team.member() == 0;
    begin = split * params.positions_per_split + params.team.member();
    end = inside ? min((split + 1) * params.positions_per_split, params.positions) : 0;
    out_offset = split * params.out_split_stride;
  }
};

// Merges value(First) ... value(First + Count - 1) pairwise.
template <class Op, int Count, int First = 0, class Value>
__device__ __forceinline__ typename Op::Total tree(const Value& value) {
  if constexpr (Count == 1) {
    return value(First);
  } else {
    return Op::merge(tree<Op, Count / 2, First>(value), tree<Op, Count / 2, First + Count / 2>(value));
  }
}

// The densest axis is reduced. A team of adjacent threads makes one output, with U packs in flight each.
template <class Op, class T, class Out, int N, int U, bool Ragged, int Kept, int Reduced>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_along(const __grid_constant__ ReduceParams<Kept, Reduced> params, const T* x, Out* out) {
  using Total = typename Op::Total;
  const Share<Kept> share(params);
  x += params.kept_strides.offset(share.index);

  Total total = Op::identity();
  for (i64 position = share.begin; position < share.end; position += U * params.team.size()) {
    Pack<T, N> packs[U];
    Span<N> spans[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      const i64 own = position + u * params.team.size();
      spans[u] = Span<N>::all_or_none(own < share.end);
      if (own >= share.end) continue;
      const Index<Reduced> index = params.reduced.unravel(own);
      const T* row = x + params.reduced_strides.row(index);
      if constexpr (Ragged) {
        const i64 first = index[Reduced - 1] * N - Pack<T, N>::head(row);
        spans[u] = Span<N>::of(first, params.length);
        packs[u] = Pack<T, N>::load(row + first, spans[u]);
      } else {
        packs[u] = Pack<T, N>::load(row + index[Reduced - 1] * (N > 1 ? N : params.reduced_strides.last()));
      }
    }
    total = Op::merge(total, tree<Op, U>([&](int u) {
                        if (!spans[u].any()) return Op::identity();
                        return tree<Op, N>([&](int i) {
                          return !Ragged || spans[u].has(i) ? Total(packs[u][i]) : Op::identity();
                        });
                      }));
  }

  total = params.team.reduce(total, Op::merge);
  if (share.writes)
    out[share.out_offset + params.out_strides.offset(share.index)] = Out(divided(total, params.divisor));
}

// The densest axis is kept. Adjacent threads hold adjacent packs of outputs, and a team of spaced threads
// runs down the reduced positions with U packs in flight each.
template <class Op, class T, class Out, int N, int U, bool Ragged, int Kept, int Reduced>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_across(const __grid_constant__ ReduceParams<Kept, Reduced> params, const T* x, Out* out) {
  static_assert(!Ragged, "unaligned columns take N = 1");
  using Total = typename Op::Total;
  Share<Kept> share(params);
  share.index[Kept - 1] *= N;
  x += params.kept_strides.offset(share.index);

  Values<Total, N> totals;
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] = Op::identity();
  for (i64 position = share.begin; position < share.end; position += U * params.team.size()) {
    const auto inside = [&](int u) { return position + u * params.team.size() < share.end; };
    Pack<T, N> packs[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      const Index<Reduced> index = params.reduced.unravel(position + u * params.team.size());
      if (inside(u)) packs[u] = Pack<T, N>::load(x + params.reduced_strides.offset(index));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto item = [&](int u) { return inside(u) ? Total(packs[u][i]) : Op::identity(); };
      totals[i] = Op::merge(totals[i], tree<Op, U>(item));
    }
  }

  totals = params.team.reduce(totals, [](Values<Total, N> a, const Values<Total, N>& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = Op::merge(a[i], b[i]);
    return a;
  });
  if (!share.writes) return;
#pragma unroll
  for (int i = 0; i < N; ++i) totals[i] = divided(totals[i], params.divisor);
  out += share.out_offset + params.out_strides.offset(share.index);
  Pack<Out, N>::rounded(totals).store(out, Span<N>::all_or_none(true), params.out_strides.last());
}

// A dense (slabs, reduced, inner) array whose slabs are too small to share among threads, such as rows of
// three. A block copies a run of slabs to shared memory in whole packs, then each thread makes outputs.
template <int Kept>
struct SlabParams {
  Shape<Kept> kept;
  Strides<Kept> out_strides;
  Extent inner;
  i64 reduced, slabs, slabs_per_block, divisor;
};

// Where a slab is one row of a few elements, `Row` is its length, else 0: a loop of unknown length would
// take more instructions than so few bytes leave time for.
template <class Op, class T, class Out, int U, int Kept, int Row>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_slabs(const __grid_constant__ SlabParams<Kept> params, const T* x, Out* out) {
  constexpr int N = kPackItems<T>, kLine = 128 / sizeof(T), kPad = sizeof(T) < 4 ? 4 / sizeof(T) : 1;
  constexpr int kItems = kReduceThreads * U * N;
  __shared__ T items[kItems + kItems / kLine * kPad];
  // A word of padding after every 128 bytes spreads any slab size over the banks.
  const auto padded = [](u32 i) { return i + i / kLine * kPad; };

  const int inner = Row ? 1 : params.inner.size, reduced = Row ? Row : params.reduced;
  const i64 first_slab = blockIdx.x * params.slabs_per_block;
  const int slabs = min(params.slabs_per_block, params.slabs - first_slab);
  x += first_slab * reduced * inner;
  const int head = Pack<T>::head(x);

  Pack<T> packs[U];
#pragma unroll
  for (int u = 0; u < U; ++u) {
    const int first = (u * kReduceThreads + threadIdx.x) * N - head;
    packs[u] = Pack<T>::load(x + first, Span<N>::of(first, slabs * reduced * inner));
  }
#pragma unroll
  for (int u = 0; u < U; ++u) {
#pragma unroll
    for (int i = 0; i < N; ++i) items[padded((u * kReduceThreads + threadIdx.x) * N) + i] = packs[u].item(i);
  }
  __syncthreads();

  for (int output = threadIdx.x; output < slabs * inner; output += kReduceThreads) {
    const int slab = Row ? output : params.inner.quotient(output);
    const int start = head + output + slab * (reduced - 1) * inner;
    typename Op::Total total = Op::identity();
    for (int i = 0; i < reduced; ++i) total = Op::merge(total, Compute<T>(items[padded(start + i * inner)]));
    const Index<Kept> index = params.kept.unravel(first_slab * inner + output);
    out[params.out_strides.offset(index)] = Out(divided(total, params.divisor));
  }
}

}  // namespace cupyops
