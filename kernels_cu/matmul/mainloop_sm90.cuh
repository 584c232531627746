// The mainloops on wgmma and tensor copies, in the manner of FlashAttention-3.
//
// Each of `Groups` consumer warpgroups takes 64 rows of A and all the columns of a tile. One more warpgroup
// produces: one of its threads starts the operands' copies, and two of its warps serve the ColumnData. The
// two have a ring each, so that neither waits for the other. matmul_sm90.cu gives the warps their roles.
#pragma once
#include "matmul/consumer.cuh"
#include "matmul/swizzled_tile.cuh"

namespace cupyops {

constexpr int kGroupWarps = 4;
constexpr int kColumnThreads = 2 * kWarp;

// What both loops share. A tile of B is `Slices` slices, and the ring of ColumnData holds `ColumnStages`.
template <int Groups, int Columns, int Slices, int ColumnStages>
struct WarpSpecialized {
  static constexpr int kGroups = Groups;
  static constexpr int kSliceColumns = Columns / Slices;
  static constexpr int kThreads = (Groups + 1) * kGroupWarps * kWarp;
  using Layout = ScoreLayout<float, Groups * kGroupWarps, 4, 2, kSliceColumns / 4>;
  using Scores = Accumulators<Slices, Layout::kThreadColumns>;

  template <class ColumnData>
  using ColumnPipeline = Pipeline<ColumnData, ColumnStages>;

  // Fetches each slice's ColumnData. Once the consumers are done with it, merges what they have left there.
  template <class ColumnData, class Consumer>
  __device__ static void serve_columns(ColumnPipeline<ColumnData>& columns, const MatmulShape& shape,
                                       const Consumer& consumer) {
    const auto each_column = [](const auto& visit) {
#pragma unroll 1
      for (int i = threadIdx.x % kColumnThreads; i < kSliceColumns; i += kColumnThreads) visit(i);
    };
    auto ahead = slices(shape, consumer);
    auto behind = ahead;
    PipelineState<ColumnStages> at;
#pragma unroll 1
    for (bool lapped = false; !behind.done(); at.advance(), lapped |= at.stage == 0) {
      ColumnData& data = columns.stages[at.stage];
      if (lapped) {
        columns.wait_until_empty(at);
        if constexpr (Consumer::kMergesColumns)
          each_column([&](int i) { consumer.merge_column(data, i, behind); });
        behind.advance();
      }
      if (ahead.done()) continue;
      each_column([&](int i) { consumer.fetch(data, i, ahead, AsyncCopy{}); });
      columns.full[at.stage].expect_own_copies();
      columns.full[at.stage].arrive();
      ahead.advance();
    }
  }

 protected:
  template <class Consumer>
  __device__ static auto slices(const MatmulShape& shape, const Consumer& consumer) {
    return slices_of<kSliceColumns>(consumer, shape, 0);
  }

  // Slices past the split's end are copied too, so that a stage always expects the same bytes.
  template <class Tile, class Cursor>
  __device__ static void start_fill(Tile& tile, const TensorMap& b, Cursor& cursor, int k, Mbarrier& full) {
#pragma unroll
    for (int s = 0; s < Slices; ++s, cursor.advance()) {
      tile.template start_fill<kSliceColumns>(s * kSliceColumns, b, cursor.first, k, full);
    }
  }

  // Hands a tile's slices to the consumer. `extend` makes its `where` from a Where.
  template <class ColumnData, class Cursor, class Consumer, class Extend>
  __device__ static void absorb(Scores& scores, Cursor& cursor, ColumnPipeline<ColumnData>& columns,
                                PipelineState<ColumnStages>& at, Consumer& consumer, const Extend& extend) {
    // The consumer's code is in the kernel twice at most. Further slices move down to the first two's
    // registers.
    constexpr int kUnrolled = Slices < 2 ? Slices : 2;
#pragma unroll 1
    for (int first = 0; first < Slices; first += kUnrolled) {
#pragma unroll
      for (int s = 0; s < kUnrolled; ++s) {
        if (Slices > 1 && cursor.done()) return;
        columns.wait_until_full(at);
        consumer.absorb(scores[s], extend(Where<ColumnData>{cursor, columns.stages[at.stage]}));
        __syncwarp();
        columns.release(at);
        at.advance();
        cursor.advance();
      }
#pragma unroll
      for (int s = kUnrolled; s < Slices; ++s) scores[s - kUnrolled] = scores[s];
    }
  }
};

// For narrow rows. The block's rows of A stay in shared memory, and each stage holds whole rows of B. The
// warpgroups take turns with the tensor cores.
template <class T, int Groups, int Columns, int Slices, bool TransposedA, bool TransposedB, int Stages,
          int Width>
struct ResidentSm90 : WarpSpecialized<Groups, Columns, Slices, Stages * Slices> {
  using Base = WarpSpecialized<Groups, Columns, Slices, Stages * Slices>;
  using typename Base::Layout, typename Base::Scores;
  using TileA = SwizzledTile<Layout::kBlockRows, Width, TransposedA>;
  using TileB = SwizzledTile<Columns, Width, TransposedB>;
  using Weights = Values<Fragment, Columns / 16>;

  template <class ColumnData>
  struct Memory {
    TileA a;
    Pipeline<TileB, Stages> tiles;
    typename Base::template ColumnPipeline<ColumnData> columns;
    Mbarrier a_is_full;

    __device__ void init() {
      a_is_full.init(1);
      tiles.init(1, Layout::kWarps);
      columns.init(kColumnThreads, Layout::kWarps);
    }
  };

  // Keeps the weights, so that their products can share a turn with the next tile's scores.
  template <class ColumnData>
  struct WhereWithRows : Where<ColumnData> {
    static constexpr bool kDefersProducts = true;
    Weights& kept;

    template <class Sums>
    __device__ void accumulate(Sums&, int k, const Values<Fragment, 1>& weights) const {
      kept[k] = weights[0];
    }
  };

  template <class ColumnData, class Consumer>
  __device__ static void produce(Memory<ColumnData>& memory, const MatmulShape& shape, const TensorMap& a,
                                 const TensorMap& b, const Consumer& consumer) {
    auto cursor = Base::slices(shape, consumer);
    if (cursor.done()) return;
    memory.a_is_full.arrive_and_expect(sizeof(TileA));
    memory.a.template start_fill<Layout::kBlockRows>(0, a, blockIdx.x * Layout::kBlockRows, 0,
                                                     memory.a_is_full);
#pragma unroll 1
    for (PipelineState<Stages> at; !cursor.done(); at.advance()) {
      Mbarrier& full = memory.tiles.full[at.stage];
      memory.tiles.wait_until_empty(at);
      full.arrive_and_expect(sizeof(TileB));
      Base::start_fill(memory.tiles.stages[at.stage], b, cursor, 0, full);
    }
  }

  template <class ColumnData, class Consumer>
  __device__ static void consume(Memory<ColumnData>& memory, const MatmulShape& shape, Consumer& consumer) {
    static_assert(!Consumer::kAccumulates || Slices == 1);
    auto cursor = Base::slices(shape, consumer);
    if (cursor.done()) return;
    const Turns<Groups> turns{consumer.layout.warp / kGroupWarps};
    auto& tiles = memory.tiles;
    PipelineState<Stages> at;
    PipelineState<Stages * Slices> column_at;
    Scores scores;
    Weights weights;

    const auto start_scores = [&] {
      scores = {};  // which ends their life: the first product does not read them
#pragma unroll
      for (int k = 0; k < Width / 16; ++k) {
        start_product<T>(scores, memory.a.as_factor(turns.group, k), tiles.stages[at.stage].as_factor(0, k),
                         k);
      }
    };
    const auto in_turn = [&](const auto& start_all, auto&... registers) {
      turns.take();
      begin_products(registers...);
      start_all();
      commit_products();
      turns.pass();
      await_products<0>(registers...);
    };
    const auto multiply = [&] {
      tiles.wait_until_full(at);
      in_turn(start_scores);
      pin(scores);
    };
    const auto absorb = [&] {
      Base::absorb(scores, cursor, memory.columns, column_at, consumer,
                   [&](const auto& where) { return WhereWithRows<ColumnData>{where, weights}; });
    };

    turns.begin();
    memory.a_is_full.wait(0);
    if constexpr (Consumer::kAccumulates) {
      const auto start_sums = [&](const TileB& rows) {
#pragma unroll
        for (int k = 0; k < Columns / 16; ++k)
          start_product<T>(consumer.sums, weights[k], rows.as_summand(k));
      };
      multiply();
#pragma unroll 1
      while (absorb(), !cursor.done()) {
        const auto before = at;
        at.advance();
        tiles.wait_until_full(at);
        in_turn([&] { start_sums(tiles.stages[before.stage]), start_scores(); }, weights, consumer.sums);
        pin(scores);
        tiles.release(before);
      }
      in_turn([&] { start_sums(tiles.stages[at.stage]); }, weights, consumer.sums);
    } else {
#pragma unroll 1
      for (; !cursor.done(); at.advance()) {
        multiply();
        tiles.release(at);
        absorb();
      }
    }
    turns.end();
  }
};

// For rows of any width. Both operands pass through the ring, 64 items of each row at a time. A warpgroup
// starts a step's products before those of the step before have ended, and the ring fills while it absorbs.
template <class T, int Groups, int Columns, int Slices, bool TransposedA, bool TransposedB, int Stages>
struct KLoopSm90 : WarpSpecialized<Groups, Columns, Slices, Slices> {
  using Base = WarpSpecialized<Groups, Columns, Slices, Slices>;
  using typename Base::Layout, typename Base::Scores;
  static constexpr int kDepth = 64;

  struct Stage {
    SwizzledTile<Layout::kBlockRows, kDepth, TransposedA> a;
    SwizzledTile<Columns, kDepth, TransposedB> b;
  };

  template <class ColumnData>
  struct Memory {
    Pipeline<Stage, Stages> tiles;
    typename Base::template ColumnPipeline<ColumnData> columns;

    __device__ void init() {
      tiles.init(1, Layout::kWarps);
      columns.init(kColumnThreads, Layout::kWarps);
    }
  };

  template <class ColumnData, class Consumer>
  __device__ static void produce(Memory<ColumnData>& memory, const MatmulShape& shape, const TensorMap& a,
                                 const TensorMap& b, const Consumer& consumer) {
    auto cursor = Base::slices(shape, consumer);
    int k = 0;
#pragma unroll 1
    for (PipelineState<Stages> at; !cursor.done(); at.advance()) {
      Stage& stage = memory.tiles.stages[at.stage];
      Mbarrier& full = memory.tiles.full[at.stage];
      auto next = cursor;
      memory.tiles.wait_until_empty(at);
      full.arrive_and_expect(sizeof(Stage));
      stage.a.template start_fill<Layout::kBlockRows>(0, a, blockIdx.x * Layout::kBlockRows, k, full);
      Base::start_fill(stage.b, b, next, k, full);
      k += kDepth;
      if (k < int(shape.width)) continue;
      k = 0;
      static_cast<Slice&>(cursor) = next;
    }
  }

  template <class ColumnData, class Consumer>
  __device__ static void consume(Memory<ColumnData>& memory, const MatmulShape& shape, Consumer& consumer) {
    const int group = consumer.layout.warp / kGroupWarps;
    auto& tiles = memory.tiles;
    PipelineState<Stages> at, before;
    PipelineState<Slices> column_at;
#pragma unroll 1
    for (auto cursor = Base::slices(shape, consumer); !cursor.done();) {
      Scores scores{};
      pin(scores);
      int k = 0;
#pragma unroll 1
      do {
        const Stage& stage = tiles.stages[at.stage];
        tiles.wait_until_full(at);
        begin_products();
#pragma unroll
        for (int i = 0; i < kDepth / 16; ++i) {
          start_product<T>(scores, stage.a.as_factor(group, i), stage.b.as_factor(0, i), true);
        }
        commit_products();
        await_products<1>();
        if (k) tiles.release(before);
        before = at;
        at.advance();
      } while ((k += kDepth) < int(shape.width));
      await_products<0>(scores);
      tiles.release(before);
      Base::absorb(scores, cursor, memory.columns, column_at, consumer,
                   [](const auto& where) { return where; });
    }
  }
};

}  // namespace cupyops
