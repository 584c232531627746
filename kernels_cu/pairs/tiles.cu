// The tensor-core path, in the manner of FlashAttention-2: logits exist only in registers.
//
// A block keeps its own rows in shared memory, 16 Slabs for each of its four warps, and loops over tiles of
// `Columns` other rows, each copied while the one before it is at work. For a tile, a warp multiplies its
// rows by the tile's transpose. The forward pass adds those logits to its rows' Partial. The backward pass
// turns them into dlogits, which lie in the registers just as a left operand must, and adds dlogits x tile
// to its rows' sums. Where the rows are few, the other rows are cut into splits, and blockIdx.y picks one.
#include "pairs/epilogue.cuh"
#include "pairs/mainloop.cuh"

namespace cupyops {

struct TileParams {
  Table table;
  Range own, other;
  i64 per_split;  // of the others, in whole tiles
  i64 start;      // the backward pass's first row of `sums`
};

template <int Fields, int Columns, bool Ids>
struct TileColumns {
  float fields[Fields][Columns];
  i64 ids[Ids ? Columns : 1];
};

template <class Epilogue, class T, int Width, int Slabs, int Columns, bool Ids, bool OtherHasTerm,
          class Other = BackwardRow<Epilogue, OtherHasTerm>,
          class Loop = Mainloop<T, Width, Slabs, Columns, TileColumns<Other::kFields, Columns, Ids>>>
struct MaskedLoop : Loop {
  using Loop::column, Loop::of_column, Loop::offset, Loop::shared, Loop::warp_offset;
  using Loop::kRows, Loop::kThreadColumns, Loop::kThreadRows, Loop::kWarpRows;
  using typename Loop::Products, typename Loop::Tile;

  const TileParams& params;
  const T* rows;
  RowStats<float> stats;
  const i64* ids;
  Values<i64, kThreadRows> own_ids;

  __device__ int own(int r) const { return int(params.own.first) + min(offset(r), params.own.size() - 1); }

  __device__ static Other other(const Tile& tile, int c) {
    Other row;
#pragma unroll
    for (int i = 0; i < Other::kFields; ++i) row.fields[i] = of_column(tile.data.fields[i], c);
    return row;
  }

  __device__ bool same_label(const Tile& tile, int r, int c) const {
    if constexpr (Epilogue::kLabelled) return own_ids[r] == of_column(tile.data.ids, c);
    return false;
  }

  // Calls visit(tile, products) for each tile, with the products of masked pairs at -inf.
  template <bool Resident, class Visit>
  __device__ void run(const Visit& visit) {
    const int begin = params.other.first + blockIdx.y * params.per_split;
    const int end = min(begin + params.per_split, params.other.end);
    const int first_own = params.own.first + blockIdx.x * kRows;
    if constexpr (Ids) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) own_ids[r] = ids[own(r)];
    }
    // The partners of the warp's rows are consecutive, from here on.
    const int partners =
        params.table.partner(int(params.own.first)) - int(params.table.interleaved) + warp_offset();
    Loop::template run<Resident>(
        begin, end,
        [&](SharedRows<Width> target) {
          target.template start_fill<kRows, kTileThreads>(rows + i64(first_own) * Width,
                                                          int(params.own.end) - first_own);
        },
        [&](Tile& tile, int first) { start_fill(tile, first, end); },
        [&](const Tile& tile, Products& products, int first) {
          mask(products, tile, first, end, partners);
          visit(tile, products);
        });
  }

  // Past the end, a tile has zero rows with the stats of the last row, so that their dlogits are plain zeros.
  __device__ void start_fill(Tile& tile, int first, int end) const {
    shared(tile.rows).template start_fill<Columns, kTileThreads>(rows + i64(first) * Width, end - first);
    const int thread = fresh_thread_index(), row = min(first + thread, end - 1);
    if (thread >= Columns) return;
#pragma unroll
    for (int i = 0; i < Other::kFields; ++i) {
      start_copy(__cvta_generic_to_shared(&tile.data.fields[i][thread]),
                 &stats.at(params.table, Other::stat(i), row));
    }
    if constexpr (Ids) start_copy(__cvta_generic_to_shared(&tile.data.ids[thread]), ids + row);
  }

  // Most tiles hold no partner and are whole, and skip the first half of this.
  __device__ void mask(Products& products, const Tile& tile, int first, int end, int partners) const {
    const auto mask_where = [&](const auto& condition) {
      const float masked = masked_product(stats.scale_log2());
#pragma unroll
      for (int i = 0; i < kThreadRows * kThreadColumns; ++i) {
        const int r = i % kThreadRows, c = i / kThreadRows;
        if (condition(r, c)) products.at(r, c) = masked;
      }
    };
    if (first + Columns > end || (partners < first + Columns && first < partners + kWarpRows)) {
      const int lane = fresh_thread_index() % kWarp;
      mask_where([&](int r, int c) {
        const int other = first + column(c, lane);
        return other >= end || params.table.paired(partners + lane / 4 + 8 * r, other);
      });
    }
    if constexpr (Ids && !Epilogue::kLabelled) {
      const int top = int(params.own.first) + offset(0);
      mask_where([&](int r, int c) {
        return params.table.share_id(top + 8 * r, own_ids[r], first + column(c), of_column(tile.data.ids, c));
      });
    }
  }
};

template <class Epilogue, class T, int Width, int Slabs, int Columns, bool Ids>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    tiles_forward(const __grid_constant__ TileParams params, const T* rows, RowStats<float> stats,
                  const i64* ids, typename Epilogue::Partial* partials) {
  using Loop = MaskedLoop<Epilogue, T, Width, Slabs, Columns, Ids, false>;
  constexpr int R = Loop::kThreadRows, N = Loop::kThreadColumns;
  const Table& table = params.table;
  Loop mainloop{{}, params, rows, stats, ids};

  ForwardRow<float> own[R];
  typename Epilogue::Partial partial[R];
#pragma unroll
  for (int r = 0; r < R; ++r) own[r] = {table, stats, mainloop.own(r)}, partial[r] = Epilogue::empty();

  mainloop.template run<!Epilogue::kLabelled || Slabs == 1>([&](const auto& tile, auto& products) {
    Values<float, N> factors;
#pragma unroll
    for (int c = 0; c < N; ++c) factors[c] = mainloop.other(tile, c).descale() * own[0].sign;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Values<float, N> t;
#pragma unroll
      for (int c = 0; c < N; ++c) t[c] = products.at(r, c) * factors[c];
      Epilogue::absorb(partial[r], t, own[r], [&](int c) { return mainloop.same_label(tile, r, c); });
    }
  });

#pragma unroll
  for (int r = 0; r < R; ++r) {
    const auto whole =
        Team{2}.reduce(partial[r], [](const auto& a, const auto& b) { return Epilogue::merge(a, b); });
    if (threadIdx.x % 4 == 0 && mainloop.offset(r) < params.own.size()) {
      partials[blockIdx.y * table.terms + table.term_of(mainloop.own(r))] = whole;
    }
  }
}

template <class Epilogue, class T, int Width, int Slabs, int Columns, bool Ids, bool OwnHasTerm,
          bool OtherHasTerm>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    tiles_backward(const __grid_constant__ TileParams params, const T* rows, RowStats<float> stats,
                   const i64* ids, float* all_sums) {
  using Loop = MaskedLoop<Epilogue, T, Width, Slabs, Columns, Ids, OtherHasTerm>;
  constexpr int R = Loop::kThreadRows;
  Loop mainloop{{}, params, rows, stats, ids};

  BackwardRow<Epilogue, OwnHasTerm> own[R];
  Values<float, R> scales_log2;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    own[r] = own[r].read(params.table, stats, mainloop.own(r));
    scales_log2[r] = stats.row_scale_log2(own[r].descale());
  }

  Accumulator sums[Slabs][Width / 8] = {};
  mainloop.template run<(Width <= 64 && !Ids)>([&](const auto& tile, auto& products) {
#pragma unroll
    for (int k = 0; k < Columns / 16; ++k) {
      Fragment dlogits[Slabs];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int c = 4 * k + 2 * half;
        const auto left = mainloop.other(tile, c), right = mainloop.other(tile, c + 1);
#pragma unroll
        for (int r = 0; r < R; ++r) {
          const auto dlogit = [&](const auto& other, int c) {
            const bool same_label = mainloop.same_label(tile, r, c);
            return pair_dlogit(own[r], other, products.at(r, c), scales_log2[r], same_label) *
                   other.descale();
          };
          dlogits[r / 2][2 * half + r % 2] = T::pair(dlogit(left, c), dlogit(right, c + 1));
        }
      }
#pragma unroll
      for (int n = 0; n < Width / 16; ++n) {
        mainloop.multiply_add_all(sums, 2 * n, dlogits, mainloop.shared(tile.rows).as_right(k, n));
      }
    }
  });

#pragma unroll
  for (int r = 0; r < R; ++r) {
    if (mainloop.offset(r) >= params.own.size()) break;
    float* target =
        all_sums + (params.start + i64(blockIdx.y) * params.own.size() + mainloop.offset(r)) * Width;
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
      const Accumulator& part = sums[r / 2][n];
      const Values<float, 2> pair{part[r % 2 * 2], part[r % 2 * 2 + 1]};
      Pack<float, 2>::rounded(pair).store(target + mainloop.column(2 * n));
    }
  }
}

}  // namespace cupyops
