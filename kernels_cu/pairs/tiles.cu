// The tensor-core path: mainloop, mask and epilogue in one kernel, so that logits exist only in registers.
//
// The forward pass adds each tile's logits to its rows' Partial. The backward pass turns them into dlogits,
// which lie in the registers just as a left operand must, and adds dlogits x tile to its rows' sums. Where
// the rows are few, the other rows are cut into splits, and blockIdx.y picks one.
#include "pairs/epilogue.cuh"
#include "pairs/mainloop.cuh"
#include "pairs/mask.cuh"

namespace cupyops {

struct TileParams {
  Table table;
  Range own, other;
  i64 per_split;     // of the others, in whole tiles
  i64 split_stride;  // of the results, in rows
  i64 fresh;         // whether these are the first results of the own rows, or are added to earlier ones
};

// The mainloop over rows of the table, with masked products. The two flags say whose terms the logits enter.
template <class Epilogue, class Mask, class T, int Width, int Slabs, int Columns, bool OwnHasTerm,
          bool OtherHasTerm>
struct MaskedLoop {
  using Other = BackwardRow<Epilogue, OtherHasTerm>;

  static_assert(Columns % 4 == 0, "the ids are read 16 bytes at a time");

  // The partners and the limits are the anchors', which as a rule are the own rows.
  struct alignas(8) ColumnData {
    float fields[Other::kFields][Columns];
    i64 ids[Mask::kIds ? Columns : 1];
    int partners[OwnHasTerm ? 2 : Columns];
    float limits[Mask::kLimits && !OwnHasTerm ? Columns : 2];
  };
  using Loop = Mainloop<T, Width, Slabs, Columns, ColumnData>;
  using Products = typename Loop::Products;
  static constexpr int R = Loop::kThreadRows, N = Loop::kThreadColumns;

  const TileParams& params;
  RowStats<float> stats;
  const i64* ids;
  Loop loop;
  MaskRow<float> own_rows[R];

  __device__ bool has_row(int r) const { return loop.offset(r) < params.own.size(); }
  __device__ int clamped(int offset) const {
    return int(params.own.first) + min(offset, params.own.size() - 1);
  }
  __device__ int own(int r) const { return clamped(loop.offset(r)); }
  // Where the results of the thread's row r go.
  __device__ i64 result(int r) const { return blockIdx.y * params.split_stride + loop.offset(r); }

  __device__ static Other other(const ColumnData& data, int c) {
    Other row;
#pragma unroll
    for (int i = 0; i < Other::kFields; ++i) row.fields[i] = Loop::of_column(data.fields[i], c);
    return row;
  }

  __device__ Pair pair(const ColumnData& data, int first, int r, int c) const {
    const int lane = threadIdx.x % kWarp, row = int(params.own.first) + loop.warp_offset() + lane / 4 + 8 * r;
    return {row, first + Loop::column(c),
            Epilogue::kLabelled && own_rows[r].id == Loop::of_column(data.ids, c)};
  }

  // As Mainloop's. `own_data` and `other_data` are the stored rows from the start of each range.
  template <bool Resident, class Visit>
  __device__ void run(const T* own_data, const T* other_data, const Visit& visit) {
    const int begin = params.other.first + blockIdx.y * params.per_split;
    const int end = min(begin + params.per_split, params.other.end), before = blockIdx.x * Loop::kRows;
#pragma unroll
    for (int r = 0; r < R; ++r) own_rows[r] = Mask::read(params.table, stats, ids, own(r));
    const int lane_partner =
        stats.partner(params.table, clamped(loop.warp_offset() + threadIdx.x % Loop::kWarpRows));
    loop.template run<Resident>(
        begin, end,
        [&](SharedRows<Width> target) {
          target.template start_fill<Loop::kRows, kTileThreads>(own_data + i64(before) * Width,
                                                                params.own.size() - before);
        },
        [&](auto& tile, int first) {
          const T* source = other_data + i64(first - int(params.other.first)) * Width;
          Loop::shared(tile.rows).template start_fill<Columns, kTileThreads>(source, end - first);
          start_fill(tile.data, first, end);
        },
        [&](const auto& tile, Products& products, int first) {
          mask_by_index(products, tile.data, first, end, lane_partner);
          mask_by_value(products, tile.data, first);
          visit(tile, products, first);
        });
  }

  // Past the end, a tile has zero rows with the stats of the last row, so that their dlogits are plain zeros.
  __device__ void start_fill(ColumnData& data, int first, int end) const {
    const Table& table = params.table;
    const int thread = fresh_thread_index(), row = min(first + thread, end - 1);
    if (thread >= Columns) return;
    const auto copy = [&](auto* items, const auto& source) {
      start_copy(__cvta_generic_to_shared(items + thread), &source);
    };
#pragma unroll
    for (int i = 0; i < Other::kFields; ++i) copy(data.fields[i], stats.at(table, Other::stat(i), row));
    if constexpr (Mask::kIds) copy(data.ids, ids[row]);
    if constexpr (!OwnHasTerm) copy(data.partners, stats.partner(table, row));
    if constexpr (!OwnHasTerm && Mask::kLimits) copy(data.limits, stats.at(table, stats.kLimit, row));
  }

  template <class Condition>
  __device__ void mask_where(Products& products, const Condition& condition) const {
    const float masked = masked_product(stats->scale);
#pragma unroll
    for (int i = 0; i < R * N; ++i) {
      if (condition(i % R, i / R)) products.at(i % R, i / R) = masked;
    }
  }

  // Most tiles are whole, and hold neither the warp's rows nor a partner. One vote finds that out.
  __device__ void mask_by_index(Products& products, const ColumnData& data, int first, int end,
                                int lane_partner) const {
    const int top = int(params.own.first) + loop.warp_offset(), lane = fresh_thread_index() % kWarp;
    bool found = first + Columns > end || (top < first + Columns && first < top + Loop::kWarpRows);
    if constexpr (OwnHasTerm) {
      found |= u32(lane_partner - first) < Columns;
    } else {
#pragma unroll
      for (int c = 0; c < Columns; c += kWarp) {
        found |= u32(data.partners[min(c + lane, Columns - 1)] - top) < Loop::kWarpRows;
      }
    }
    if (!__any_sync(kAllLanes, found)) return;
    Values<int, R> partners;
#pragma unroll
    for (int r = 0; OwnHasTerm && r < R; ++r)
      partners[r] = __shfl_sync(kAllLanes, lane_partner, lane / 4 + 8 * r);
    mask_where(products, [&](int r, int c) {
      const int own = top + lane / 4 + 8 * r, other = first + Loop::column(c, lane);
      return (other >= end) | (OwnHasTerm ? Mask::by_index(own, partners[r], other)
                                          : Mask::by_index(other, Loop::of_column(data.partners, c), own));
    });
  }

  __device__ void mask_by_value(Products& products, const ColumnData& data, int first) const {
    if constexpr ((Mask::kIds && !Epilogue::kLabelled) || Mask::kLimits) {
      const int top = int(params.own.first) + loop.offset(0);
      mask_where(products, [&](int r, int c) {
        MaskRow<float> own = own_rows[r], other{first + Loop::column(c)};
        own.index = top + 8 * r, other.descale = Loop::of_column(data.fields[0], c);
        if constexpr (Mask::kIds) other.id = Loop::of_column(data.ids, c);
        if constexpr (Mask::kLimits && !OwnHasTerm) other.limit = Loop::of_column(data.limits, c);
        return Mask::by_value(params.table, own, other, products.at(r, c), (OwnHasTerm ? own : other).limit);
      });
    }
  }
};

template <class Epilogue, class Mask, class T, int Width, int Slabs, int Columns, class... Parameters>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    tiles_forward(const __grid_constant__ TileParams params, const T* own_data, const T* other_data,
                  RowStats<float> stats, const i64* ids, typename Epilogue::Partial* partials,
                  Parameters... parameters) {
  using Masked = MaskedLoop<Epilogue, Mask, T, Width, Slabs, Columns, true, false>;
  constexpr int R = Masked::R, N = Masked::N;
  const Epilogue epilogue{{}, parameters...};
  Masked masked{params, stats, ids};

  ForwardRow<float> own[R];
  typename Epilogue::Partial partial[R];
#pragma unroll
  for (int r = 0; r < R; ++r) own[r] = {params.table, stats, masked.own(r)}, partial[r] = Epilogue::empty();

  constexpr bool kResident = Slabs == 1 || !(Epilogue::kLabelled || Mask::kLimits);
  masked.template run<kResident>(own_data, other_data, [&](const auto& tile, auto& products, int first) {
    Values<float, N> factors;
#pragma unroll
    for (int c = 0; c < N; ++c) factors[c] = masked.other(tile.data, c).descale() * own[0].to_t;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Values<float, N> t;
#pragma unroll
      for (int c = 0; c < N; ++c) t[c] = products.at(r, c) * factors[c];
      epilogue.absorb(partial[r], t, own[r], [&](int c) { return masked.pair(tile.data, first, r, c); });
    }
  });

#pragma unroll
  for (int r = 0; r < R; ++r) {
    const auto whole = merged<Epilogue>(Team{2}, partial[r]);
    if (threadIdx.x % 4 != 0 || !masked.has_row(r)) continue;
    auto& result = partials[masked.result(r)];
    result = params.fresh ? whole : Epilogue::merge(result, whole);
  }
}

template <class Epilogue, class Mask, class T, int Width, int Slabs, int Columns, bool OwnHasTerm,
          bool OtherHasTerm, class... Parameters>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    tiles_backward(const __grid_constant__ TileParams params, const T* own_data, const T* other_data,
                   RowStats<float> stats, const i64* ids, float* all_sums, Parameters... parameters) {
  using Masked = MaskedLoop<Epilogue, Mask, T, Width, Slabs, Columns, OwnHasTerm, OtherHasTerm>;
  using Loop = typename Masked::Loop;
  constexpr int R = Masked::R;
  const Epilogue epilogue{{}, parameters...};
  Masked masked{params, stats, ids};

  BackwardRow<Epilogue, OwnHasTerm> own[R];
  Values<float, R> scales_log2;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    own[r] = own[r].read(params.table, stats, masked.own(r));
    scales_log2[r] = row_scale(stats->scale_log2, own[r].descale());
  }

  Accumulator sums[Slabs][Width / 8] = {};
  // `adjusted` gives a BackwardRow as the dlogits are to see it.
  const auto run = [&](const auto& adjusted) {
    constexpr bool kResident = Width <= 64 && !Mask::kIds && !Mask::kLimits;
    masked.template run<kResident>(own_data, other_data, [&](const auto& tile, auto& products, int first) {
#pragma unroll
      for (int k = 0; k < Columns / 16; ++k) {
        Fragment dlogits[Slabs];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int c = 4 * k + 2 * half;
          const auto left = adjusted(masked.other(tile.data, c)),
                     right = adjusted(masked.other(tile.data, c + 1));
#pragma unroll
          for (int r = 0; r < R; ++r) {
            const auto dlogit = [&](const auto& other, int c) {
              const Pair pair = masked.pair(tile.data, first, r, c);
              return pair_dlogit(epilogue, adjusted(own[r]), other, products.at(r, c), scales_log2[r], pair) *
                     other.descale();
            };
            dlogits[r / 2][2 * half + r % 2] = T::pair(dlogit(left, c), dlogit(right, c + 1));
          }
        }
#pragma unroll
        for (int n = 0; n < Width / 16; ++n) {
          Loop::multiply_add_all(sums, 2 * n, dlogits, Loop::shared(tile.rows).as_right(k, n));
        }
      }
    });
  };
  constexpr bool kMayShare = OwnHasTerm && OtherHasTerm && Epilogue::kExponential;
  if (kMayShare && stats->shared_shifts != 0) {
    if constexpr (kMayShare)
      run([shift = own[0].fields[1]](const auto& row) { return row.with_shift(shift); });
  } else {
    run([](const auto& row) { return row; });
  }

#pragma unroll
  for (int r = 0; r < R; ++r) {
    if (!masked.has_row(r)) break;
    float* target = all_sums + masked.result(r) * Width;
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
      const Accumulator& part = sums[r / 2][n];
      float* const items = target + Loop::column(2 * n);
      Values<float, 2> two{part[r % 2 * 2], part[r % 2 * 2 + 1]};
      if (!params.fresh) two = two + bit_cast<Values<float, 2>>(Pack<float, 2>::load(items));
      Pack<float, 2>::rounded(two).store(items);
    }
  }
}

}  // namespace cupyops
