// The mainloop that reads a block of scores which cuBLAS has made. It serves every type and architecture.
// The next slice's loads are in flight while the consumer works on one.
#pragma once
#include "matmul/consumer.cuh"
#include "matmul/mma.cuh"

namespace cupyops {

template <class C, int Warps, int Lanes, int R, int N>
struct BlockReader {
  using Item = C;
  using Layout = ScoreLayout<C, Warps, Lanes, R, N>;
  static constexpr int kThreads = Warps * kWarp;
  static constexpr int kBlocksPerMultiprocessor = sizeof(C) == 8 ? 1 : 2;
  static_assert(Layout::kColumns <= kThreads);

  template <class ColumnData>
  struct Memory {
    ColumnData data[2];  // they take turns, so that a slice needs one barrier
  };

  // `block` has the leading dimension a_stride. A consumer may overwrite the scores that it was given.
  template <class Consumer>
  __device__ static void run(const MatmulShape& shape, const C* block, const C*, Consumer& consumer) {
    using ColumnData = typename Consumer::ColumnData;
    auto& memory = dynamic_shared<Memory<ColumnData>>();
    const C* rows[R];  // a row past the end reads the last one: ptxas would sink a predicated load to its use
#pragma unroll
    for (int r = 0; r < R; ++r)
      rows[r] = block + min(consumer.layout.row(r), int(shape.rows) - 1) * shape.a_stride;

    auto cursor = slices_of<Layout::kColumns>(consumer, shape, 0);
    typename Layout::Scores next;
    const auto start_loads = [&](ColumnData& data) {
      // Segments start anywhere. Else only the block's last slice can be ragged.
      if (cursor.end - cursor.first >= Layout::kColumns && cursor.first % 2 == 0) {
        load_pairs(next, rows, cursor.first);
      } else {
        load_ragged(next, rows, cursor);
      }
      if (threadIdx.x < Layout::kColumns) consumer.fetch(data, threadIdx.x, cursor, AsyncCopy{});
      commit_copies();
    };
    if (cursor.done()) return;
    start_loads(memory.data[0]);
#pragma unroll 1
    for (int turn = 0; !cursor.done(); turn ^= 1) {
      typename Layout::Scores scores = next;
      const Where<ColumnData> where{cursor, memory.data[turn]};
      await_copies<0>();  // which also frees the other ColumnData
      cursor.advance();
      if (!cursor.done()) start_loads(memory.data[turn ^ 1]);
      consumer.absorb(scores, where);
    }
  }

 private:
  __device__ static void load_pairs(typename Layout::Scores& scores, const C* const (&rows)[R], int first) {
#pragma unroll
    for (int i = 0; i < R * N; i += 2) {
      const int r = i / N;
      const int c = i % N;
      const auto pair = Pack<C, 2>::load(rows[r] + first + Layout::column(c));
      scores[r][c] = pair[0];
      scores[r][c + 1] = pair[1];
    }
  }

  __device__ static void load_ragged(typename Layout::Scores& scores, const C* const (&rows)[R],
                                     Slice slice) {
#pragma unroll
    for (int i = 0; i < R * N; ++i) {
      const int r = i / N;
      const int column = slice.first + Layout::column(i % N);
      scores[r][i % N] = column < slice.end ? rows[r][column] : 0;
    }
  }
};

}  // namespace cupyops
