// The mainloops on mma.sync and cp.async, whose scores exist only in registers.
//
// The warps of a block are stacked: each takes 16 `Slabs` rows of A, and all the columns of a tile. So a
// row's statistics need no merge between warps.
#pragma once
#include "matmul/shared_tile.cuh"

namespace cupyops {

// For narrow rows, in the manner of FlashAttention-2. The block's rows of A stay in shared memory, or with
// `InRegisters` in registers. Each tile of B is one slice, and is copied while the one before it is at work.
template <class T, int Warps, int Slabs, int Columns, Form FormA, Form FormB, int Width, bool InRegisters>
struct Resident {
  using Item = T;
  using Layout = ScoreLayout<float, Warps, 4, 2 * Slabs, Columns / 4>;
  using TileA = SharedTile<Layout::kBlockRows, Width, FormA>;
  using TileB = SharedTile<Columns, Width, FormB>;
  static constexpr int kThreads = Warps * kWarp;
  static constexpr int kBlocksPerMultiprocessor = 8 / Warps;

  template <class ColumnData>
  struct alignas(128) Stage {
    T b[Columns * Width];
    ColumnData data;
  };

  // With `InRegisters`, A passes through the second stage's memory before the loop first fills that.
  template <class ColumnData>
  struct Memory {
    static constexpr int kStage = sizeof(Stage<ColumnData>);
    static constexpr int kRowsOfA = Layout::kBlockRows * Width * sizeof(T);

    Stage<ColumnData> stages[2];
    char rest[InRegisters ? (kRowsOfA > kStage ? kRowsOfA - kStage : 128) : kRowsOfA];

    __device__ const void* a() const { return InRegisters ? static_cast<const void*>(stages + 1) : rest; }
  };

  // The whole rows of B are at hand here, so a consumer can multiply by them again.
  template <class ColumnData>
  struct WhereWithRows : Where<ColumnData> {
    static constexpr bool kDefersProducts = false;
    TileB b;

    // Adds `weights` times the slice's rows 16 k to 16 k + 15 to the thread's part of (rows, Width) sums.
    template <class Sums>
    __device__ void accumulate(Sums& sums, int k, const Values<Fragment, Slabs>& weights) const {
#pragma unroll
      for (int n = 0; n < Width / 16; ++n) multiply_add<T>(sums, n, weights, b.as_summand(k, n));
    }
  };

  template <class Consumer>
  __device__ static void run(const MatmulShape& shape, const T* a, const T* b, Consumer& consumer) {
    using ColumnData = typename Consumer::ColumnData;
    auto& memory = dynamic_shared<Memory<ColumnData>>();
    auto cursor = slices_of<Columns>(consumer, shape, 0);
    const auto start_fill = [&](auto& stage) {
      tile_at<TileB>(stage.b).template start_fill<kThreads>(b, shape.b_stride, cursor, 0, shape.width);
      if (const int i = fresh_thread_index(); i < Columns) consumer.fetch(stage.data, i, cursor, AsyncCopy{});
      commit_copies();
    };
    if (cursor.done()) return;
    const Slice own_rows{int(blockIdx.x) * Layout::kBlockRows, int(shape.rows)};
    tile_at<TileA>(memory.a()).template start_fill<kThreads>(a, shape.a_stride, own_rows, 0, shape.width);
    start_fill(memory.stages[0]);
    await_copies<0>();

    const TileA tile_a = tile_at<TileA>(memory.a()).from_slab(consumer.layout.warp * Slabs);
    const auto load_left = [&](int k) {
      Values<Fragment, Slabs> left;
#pragma unroll
      for (int m = 0; m < Slabs; ++m) left[m] = tile_a.as_left(m, k);
      return left;
    };
    Values<Fragment, Slabs> held[Width / 16];
#pragma unroll
    for (int k = 0; InRegisters && k < Width / 16; ++k) held[k] = load_left(k);
    if constexpr (InRegisters) __syncthreads();

#pragma unroll 1
    for (int turn = 0; !cursor.done(); turn ^= 1) {
      auto& stage = memory.stages[turn];
      const WhereWithRows<ColumnData> where{{cursor, stage.data}, tile_at<TileB>(stage.b)};
      cursor.advance();
      if (!cursor.done()) start_fill(memory.stages[turn ^ 1]);
      typename Layout::Scores scores{};
#pragma unroll
      for (int k = 0; k < Width / 16; ++k) {
        const auto left = InRegisters ? held[k] : load_left(k);
#pragma unroll
        for (int n = 0; n < Columns / 16; ++n) multiply_add<T>(scores, n, left, where.b.as_right(n, k));
      }
      consumer.absorb(scores, where);
      await_copies<0>();  // which also frees this stage for the tile after next
      if constexpr (Consumer::kMergesColumns) {
        if (threadIdx.x < Columns) consumer.merge_column(where.data, threadIdx.x, where);
      }
    }
  }
};

// For rows of any width. Both operands pass through a ring of `Stages` stages, 64 items of each row at a
// time. The copies run `Stages` - 1 steps ahead, also into the next tile while the consumer is at work.
template <class T, int Warps, int Slabs, int Columns, Form FormA, Form FormB, int Stages>
struct KLoop {
  static constexpr int kDepth = 64;
  static constexpr int kSliceColumns = 64;
  static constexpr int kSlices = Columns / kSliceColumns;
  using Item = T;
  using Layout = ScoreLayout<float, Warps, 4, 2 * Slabs, kSliceColumns / 4>;
  using TileA = SharedTile<Layout::kBlockRows, kDepth, FormA>;
  using TileB = SharedTile<kSliceColumns, kDepth, FormB>;
  using Scores = typename Layout::Scores;
  static constexpr int kThreads = Warps * kWarp;
  static constexpr int kBlocksPerMultiprocessor = 8 / Warps;
  static_assert(Columns <= kThreads && Stages >= 2);

  struct Stage {
    T a[Layout::kBlockRows * kDepth];
    T b[kSlices][kSliceColumns * kDepth];
  };

  template <class ColumnData>
  struct Memory {
    Stage stages[Stages];
    ColumnData data[kSlices];
  };

  template <class Consumer>
  __device__ static void run(const MatmulShape& shape, const T* a, const T* b, Consumer& consumer) {
    using ColumnData = typename Consumer::ColumnData;
    using Cursor = decltype(slices_of<kSliceColumns>(consumer, shape, 0));
    auto& memory = dynamic_shared<Memory<ColumnData>>();
    // A tile's ColumnData sets out in its first step, and needs `Stages` steps to be sure to land.
    const int depth = max(int(shape.width), Stages * kDepth);

    Cursor ahead = slices_of<kSliceColumns>(consumer, shape, 0);
    int k_ahead = 0;
    // Past the last tile it fills in zeros. Without a branch, the compiler can spread it among the products.
    const auto start_fill = [&](Stage& stage) {
      const Slice own_rows{int(blockIdx.x) * Layout::kBlockRows, ahead.done() ? 0 : int(shape.rows)};
      tile_at<TileA>(stage.a).template start_fill<kThreads>(a, shape.a_stride, own_rows, k_ahead,
                                                            shape.width);
      Cursor slice = ahead;
#pragma unroll
      for (int s = 0; s < kSlices; ++s, slice.advance()) {
        tile_at<TileB>(stage.b[s])
            .template start_fill<kThreads>(b, shape.b_stride, slice, k_ahead, shape.width);
      }
      commit_copies();
      k_ahead += kDepth;
      if (k_ahead >= depth) {
        k_ahead = 0;
        static_cast<Slice&>(ahead) = slice;
      }
    };
#pragma unroll 1
    for (int s = 0; s < Stages - 1; ++s) start_fill(memory.stages[s]);

    int turn = 0;
#pragma unroll 1
    for (Cursor cursor = slices_of<kSliceColumns>(consumer, shape, 0); !cursor.done();) {
      Scores scores[kSlices] = {};
#pragma unroll 1
      for (int k = 0; k < depth; k += kDepth) {
        await_copies<Stages - 2>();  // which also frees the stage before this one
        const Stage& stage = memory.stages[turn];
        if (k == 0) start_fetch(memory.data, cursor, consumer);
        // The tensor cores get work before the copies are issued.
        multiply(scores, stage, consumer.layout.warp, 0);
        start_fill(memory.stages[turn ? turn - 1 : Stages - 1]);
#pragma unroll
        for (int i = 1; i < kDepth / 16; ++i) multiply(scores, stage, consumer.layout.warp, i);
        turn = turn + 1 < Stages ? turn + 1 : 0;
      }
      // This loop stays rolled, so that the consumer's code is in the kernel once.
#pragma unroll 1
      for (int s = 0; s < kSlices && !cursor.done(); ++s, cursor.advance()) {
        consumer.absorb(scores[0], Where<ColumnData>{cursor, memory.data[s]});
        if constexpr (Consumer::kMergesColumns) {
          __syncthreads();
          if (threadIdx.x < kSliceColumns) consumer.merge_column(memory.data[s], threadIdx.x, cursor);
        }
#pragma unroll
        for (int i = 1; i < kSlices; ++i) scores[i - 1] = scores[i];
      }
    }
    await_copies<0>();
  }

 private:
  __device__ static void multiply(Scores (&scores)[kSlices], const Stage& stage, int warp, int k) {
    Values<Fragment, Slabs> left;
#pragma unroll
    for (int m = 0; m < Slabs; ++m) left[m] = tile_at<TileA>(stage.a).from_slab(warp * Slabs).as_left(m, k);
#pragma unroll
    for (int i = 0; i < Columns / 16; ++i) {
      const int s = i / (kSliceColumns / 16);
      const int n = i % (kSliceColumns / 16);
      multiply_add<T>(scores[s], n, left, tile_at<TileB>(stage.b[s]).as_right(n, k));
    }
  }

  // One thread fetches each column of the tile.
  template <class ColumnData, class Cursor, class Consumer>
  __device__ static void start_fetch(ColumnData* data, Cursor slice, const Consumer& consumer) {
    const int thread = fresh_thread_index();
    const int own = thread / kSliceColumns;
#pragma unroll
    for (int s = 1; s < kSlices; ++s) {
      if (s <= own) slice.advance();
    }
    if (own < kSlices && !slice.done()) consumer.fetch(data[own], thread % kSliceColumns, slice, AsyncCopy{});
  }
};

}  // namespace cupyops
