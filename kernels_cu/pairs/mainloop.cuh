// The tensor-core mainloop, in the manner of FlashAttention-2: products of rows that exist only in registers.
//
// A block keeps its own rows in shared memory, 16 Slabs for each of its four warps, and loops over tiles of
// `Columns` other rows, each copied while the one before it is at work. For a tile, a warp multiplies its
// rows by the tile's transpose and hands the products to its caller, which masks and uses them.
#pragma once
#include "common/pack.cuh"
#include "pairs/mma.cuh"

namespace cupyops {

constexpr int kTileWarps = 4, kTileThreads = kTileWarps * kWarp, kTileBlocksPerMultiprocessor = 2;

// `ColumnData` is what the caller wants in shared memory beside each tile's rows.
template <class T, int Width, int Slabs, int Columns, class ColumnData>
struct Mainloop {
  static constexpr int kWarpRows = 16 * Slabs, kRows = kTileWarps * kWarpRows;
  // A thread has the products of this many of its warp's rows with this many of a tile's.
  static constexpr int kThreadRows = 2 * Slabs, kThreadColumns = Columns / 4;

  struct alignas(128) Tile {
    T rows[Columns * Width];
    ColumnData data;
  };
  // At the start of the block's dynamic shared memory.
  struct Memory {
    T own[kRows * Width];
    Tile tiles[2];
  };

  struct Products {
    Accumulator parts[Slabs][Columns / 8];

    __device__ float& at(int r, int c) { return parts[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  };

  // Through a shuffle, so that the compiler knows it for uniform and keeps it out of the threads' registers.
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);

  // The places among all own rows of the warp's first row and of the thread's row r, perhaps past their end.
  __device__ int warp_offset() const { return blockIdx.x * kRows + warp * kWarpRows; }
  __device__ int offset(int r) const { return warp_offset() + fresh_thread_index() % kWarp / 4 + 8 * r; }
  // The place of the thread's column c in a tile.
  __device__ static int column(int c, u32 lane = threadIdx.x) { return lane % 4 * 2 + c / 2 * 8 + c % 2; }

  // The item of the thread's column c, of an array in ColumnData. Two neighbours come in one load.
  template <class Item>
  __device__ static Item of_column(const Item* items, int c) {
    return Pack<Item, 2>::load(items + column(c - c % 2)).item(c % 2);
  }

  __device__ static SharedRows<Width> shared(const T* first) {
    return {u32(__cvta_generic_to_shared(first))};
  }

  // Calls visit(tile, products, first) for each tile of the other rows [begin, end), which starts at `first`.
  // The whole block starts its copies with fill_own(SharedRows) and fill_tile(tile, first).
  // If `Resident`, the warp's own rows stay in registers.
  template <bool Resident, class FillOwn, class FillTile, class Visit>
  __device__ void run(int begin, int end, const FillOwn& fill_own, const FillTile& fill_tile,
                      const Visit& visit) const {
    extern __shared__ __align__(128) uint4 tile_memory[];
    Memory& memory = *reinterpret_cast<Memory*>(tile_memory);
    fill_own(shared(memory.own));
    fill_tile(memory.tiles[0], begin);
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
      if (first + Columns < end) fill_tile(memory.tiles[turn ^ 1], first + Columns);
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
      visit(tile, products, first);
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
};

}  // namespace cupyops
