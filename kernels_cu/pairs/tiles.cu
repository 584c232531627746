// The tensor-core path, in the manner of FlashAttention-2: logits exist only in registers.
//
// A block keeps its own rows in shared memory, 16 Slabs for each of its four warps, and sweeps over tiles of
// `Columns` other rows, each copied while the one before it is at work. For a tile, a warp multiplies its
// rows by the tile's transpose. The forward pass adds those logits to its rows' Stats. The backward pass
// turns them into weights, which lie in the registers just as a left operand must, and adds weights x tile
// to its rows' sums. Where the rows are few, blockIdx.y cuts the sweep into pieces.
#include "common/pack.cuh"
#include "pairs/mma.cuh"
#include "pairs/scorers.cuh"

namespace cupyops {

constexpr int kTileWarps = 4, kTileThreads = kTileWarps * kWarp, kTileBlocksPerMultiprocessor = 2;

struct TileWalk {
  Table table;
  Range own, other;
  i64 per_piece;  // of the others, in whole tiles
  i64 start;      // the backward pass's first row of `sums`
};

// `Other` is the WeighedRow that is copied along with each row of a tile.
template <class T, int Width, int Slabs, int Columns, class Scorer, class Other, bool Ids>
struct Sweep {
  static constexpr int kWarpRows = 16 * Slabs, kRows = kTileWarps * kWarpRows;
  // A thread has the logits of this many of its warp's rows with this many of a tile's.
  static constexpr int kThreadRows = 2 * Slabs, kThreadColumns = Columns / 4;

  struct alignas(128) Tile {
    T rows[Columns * Width];
    float fields[Other::kFields][Columns];
    i64 ids[Ids ? Columns : 1];
  };
  struct Memory {
    T own[kRows * Width];
    Tile tiles[2];
  };

  struct Products {
    Accumulator parts[Slabs][Columns / 8];

    __device__ float& at(int r, int c) { return parts[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  };

  const TileWalk& walk;
  const T* rows;
  Facts<float> facts;
  const i64* ids;
  // Through a shuffle, so that the compiler knows it for uniform and keeps it out of the threads' registers.
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  Values<i64, kThreadRows> own_ids;

  __device__ int warp_offset() const { return blockIdx.x * kRows + warp * kWarpRows; }
  // The place of the thread's row r among the own rows, which may be past their end.
  __device__ int offset(int r) const { return warp_offset() + fresh_thread_index() % kWarp / 4 + 8 * r; }
  __device__ int own(int r) const { return int(walk.own.first) + min(offset(r), walk.own.size() - 1); }
  // The place of the thread's column c in a tile.
  __device__ static int column(int c, u32 lane = threadIdx.x) { return lane % 4 * 2 + c / 2 * 8 + c % 2; }

  __device__ static SharedRows<Width> shared(const T* first) {
    return {u32(__cvta_generic_to_shared(first))};
  }

  // Two neighbours come in one load.
  template <class Item>
  __device__ static Item of_column(const Item* items, int c) {
    return Pack<Item, 2>::load(items + column(c - c % 2)).item(c % 2);
  }

  __device__ static Other other(const Tile& tile, int c) {
    Other row;
#pragma unroll
    for (int i = 0; i < Other::kFields; ++i) row.fields[i] = of_column(tile.fields[i], c);
    return row;
  }

  __device__ bool same_label(const Tile& tile, int r, int c) const {
    if constexpr (Scorer::kLabelled) return own_ids[r] == of_column(tile.ids, c);
    return false;
  }

  // Calls visit(tile, products) for each tile, with the products of pairs that are left out at -inf.
  // If `Resident`, the warp's own rows stay in registers.
  template <bool Resident, class Visit>
  __device__ void run(const Visit& visit) {
    extern __shared__ __align__(128) uint4 tile_memory[];
    Memory& memory = *reinterpret_cast<Memory*>(tile_memory);
    const int begin = walk.other.first + blockIdx.y * walk.per_piece;
    const int end = min(begin + walk.per_piece, walk.other.end);
    const int first_own = walk.own.first + blockIdx.x * kRows;

    shared(memory.own)
        .template start_fill<kRows, kTileThreads>(rows + i64(first_own) * Width,
                                                  int(walk.own.end) - first_own);
    start_fill(memory.tiles[0], begin, end);
    if constexpr (Ids) {
#pragma unroll
      for (int r = 0; r < kThreadRows; ++r) own_ids[r] = ids[own(r)];
    }
    // The partners of the warp's rows are consecutive, from here on.
    const int partners =
        walk.table.partner(int(walk.own.first)) - int(walk.table.interleaved) + warp_offset();
    finish_copies();

    const SharedRows<Width> own_rows = shared(memory.own + warp * kWarpRows * Width);
    Fragment resident[Slabs][Width / 16];
    if constexpr (Resident) {
#pragma unroll
      for (int i = 0; i < Slabs * Width / 16; ++i) {
        resident[i % Slabs][i / Slabs] = own_rows.as_left(i % Slabs, i / Slabs);
      }
    }

#pragma unroll 1
    for (int first = begin, turn = 0; first < end; first += Columns, turn ^= 1) {
      if (first + Columns < end) start_fill(memory.tiles[turn ^ 1], first + Columns, end);
      const Tile& tile = memory.tiles[turn];
      Products products{};
#pragma unroll
      for (int k = 0; k < Width / 16; ++k) {
        Fragment left[Slabs];
#pragma unroll
        for (int m = 0; m < Slabs; ++m) left[m] = Resident ? resident[m][k] : own_rows.as_left(m, k);
#pragma unroll
        for (int n = 0; n < Columns / 16; ++n) {
          multiply_add_all(products.parts, 2 * n, left, shared(tile.rows).as_right_transposed(n, k));
        }
      }
      mask(products, tile, first, end, partners);
      visit(tile, products);
      finish_copies();  // which also frees this tile's memory for the tile after next
    }
  }

  // For each slab, adds its products with two right operands to its accumulators n and n + 1.
  template <int N>
  __device__ static void multiply_add_all(Accumulator (&sums)[Slabs][N], int n, const Fragment (&left)[Slabs],
                                          const Fragment& right) {
#pragma unroll
    for (int m = 0; m < Slabs; ++m) {
      multiply_add<T>(sums[m][n], left[m], right[0], right[1]);
      multiply_add<T>(sums[m][n + 1], left[m], right[2], right[3]);
    }
  }

  // Past the end, a tile has zero rows with the facts of the last row, so that their weights are plain zeros.
  __device__ void start_fill(Tile& tile, int first, int end) const {
    shared(tile.rows).template start_fill<Columns, kTileThreads>(rows + i64(first) * Width, end - first);
    const int thread = fresh_thread_index(), row = min(first + thread, end - 1);
    if (thread >= Columns) return;
#pragma unroll
    for (int i = 0; i < Other::kFields; ++i) {
      start_copy(__cvta_generic_to_shared(&tile.fields[i][thread]),
                 &facts.at(walk.table, Other::fact(i), row));
    }
    if constexpr (Ids) start_copy(__cvta_generic_to_shared(&tile.ids[thread]), ids + row);
  }

  // Most tiles hold no partner and are whole, and skip the first half of this.
  __device__ void mask(Products& products, const Tile& tile, int first, int end, int partners) const {
    const auto leave_out = [&](const auto& condition) {
      const float nothing = left_out(facts.gain());
#pragma unroll
      for (int i = 0; i < kThreadRows * kThreadColumns; ++i) {
        const int r = i % kThreadRows, c = i / kThreadRows;
        if (condition(r, c)) products.at(r, c) = nothing;
      }
    };
    if (first + Columns > end || (partners < first + Columns && first < partners + kWarpRows)) {
      const int lane = fresh_thread_index() % kWarp;
      leave_out([&](int r, int c) {
        const int other = first + column(c, lane);
        return other >= end || walk.table.paired(partners + lane / 4 + 8 * r, other);
      });
    }
    if constexpr (Ids && !Scorer::kLabelled) {
      const int top = int(walk.own.first) + offset(0);
      leave_out([&](int r, int c) {
        return walk.table.share_id(top + 8 * r, own_ids[r], first + column(c), of_column(tile.ids, c));
      });
    }
  }
};

template <class Scorer, class T, int Width, int Slabs, int Columns, bool Ids>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    score_tiles(const __grid_constant__ TileWalk walk, const T* rows, Facts<float> facts, const i64* ids,
                typename Scorer::Stats* partials) {
  using Tiles = Sweep<T, Width, Slabs, Columns, Scorer, WeighedRow<Scorer, false>, Ids>;
  constexpr int R = Tiles::kThreadRows, N = Tiles::kThreadColumns;
  const Table& table = walk.table;
  Tiles sweep{walk, rows, facts, ids};

  ScoredRow<float> own[R];
  typename Scorer::Stats stats[R];
#pragma unroll
  for (int r = 0; r < R; ++r) own[r] = {table, facts, sweep.own(r)}, stats[r] = Scorer::empty();

  sweep.template run<!Scorer::kLabelled || Slabs == 1>([&](const auto& tile, auto& products) {
    Values<float, N> factors;
#pragma unroll
    for (int c = 0; c < N; ++c) factors[c] = sweep.other(tile, c).unit() * own[0].sign;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      Values<float, N> t;
#pragma unroll
      for (int c = 0; c < N; ++c) t[c] = products.at(r, c) * factors[c];
      Scorer::absorb(stats[r], t, own[r], [&](int c) { return sweep.same_label(tile, r, c); });
    }
  });

#pragma unroll
  for (int r = 0; r < R; ++r) {
    const auto whole =
        Team{2}.reduce(stats[r], [](const auto& a, const auto& b) { return Scorer::merge(a, b); });
    if (threadIdx.x % 4 == 0 && sweep.offset(r) < walk.own.size()) {
      partials[blockIdx.y * table.terms + table.term_of(sweep.own(r))] = whole;
    }
  }
}

template <class Scorer, class T, int Width, int Slabs, int Columns, bool Ids, bool OwnWeighs,
          bool OtherWeighs>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    sum_tiles(const __grid_constant__ TileWalk walk, const T* rows, Facts<float> facts, const i64* ids,
              float* all_sums) {
  using Tiles = Sweep<T, Width, Slabs, Columns, Scorer, WeighedRow<Scorer, OtherWeighs>, Ids>;
  constexpr int R = Tiles::kThreadRows;
  Tiles sweep{walk, rows, facts, ids};

  WeighedRow<Scorer, OwnWeighs> own[R];
  Values<float, R> gains;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    own[r] = own[r].read(walk.table, facts, sweep.own(r));
    gains[r] = facts.gain() * own[r].unit();
  }

  Accumulator sums[Slabs][Width / 8] = {};
  sweep.template run<(Width <= 64 && !Ids)>([&](const auto& tile, auto& products) {
#pragma unroll
    for (int k = 0; k < Columns / 16; ++k) {
      Fragment weights[Slabs];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int c = 4 * k + 2 * half;
        const auto left = sweep.other(tile, c), right = sweep.other(tile, c + 1);
#pragma unroll
        for (int r = 0; r < R; ++r) {
          weights[r / 2][2 * half + r % 2] = T::pair(
              pair_weight(own[r], left, products.at(r, c), gains[r], sweep.same_label(tile, r, c)),
              pair_weight(own[r], right, products.at(r, c + 1), gains[r], sweep.same_label(tile, r, c + 1)));
        }
      }
#pragma unroll
      for (int n = 0; n < Width / 16; ++n) {
        sweep.multiply_add_all(sums, 2 * n, weights, sweep.shared(tile.rows).as_right(k, n));
      }
    }
  });

#pragma unroll
  for (int r = 0; r < R; ++r) {
    if (sweep.offset(r) >= walk.own.size()) break;
    const float unit = facts.at(walk.table, facts.kUnit, sweep.own(r));  // read again, to spare a register
    float* target = all_sums + (walk.start + i64(blockIdx.y) * walk.own.size() + sweep.offset(r)) * Width;
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
      const Accumulator& part = sums[r / 2][n];
      const Values<float, 2> pair{part[r % 2 * 2] * unit, part[r % 2 * 2 + 1] * unit};
      Pack<float, 2>::rounded(pair).store(target + sweep.column(2 * n));
    }
  }
}

}  // namespace cupyops
