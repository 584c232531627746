// A loss's consumers on the K loop, less the pairs that a guide has marked (pairs/guide.cuh).
#pragma once
#include "pairs/backward.cuh"
#include "pairs/forward.cuh"
#include "pairs/guide.cuh"

namespace cupyops {

template <class Loss>
struct Guided : Loss {
  using Loss::layout, Loss::params, Loss::stats, Loss::N, Loss::R, typename Loss::C, typename Loss::Scores;
  static_assert(Loss::kColumns == kMarkColumns);

  const u16* marks;

  template <class... Arguments>
  __device__ Guided(const PairParams& params, const u16* marks, Arguments... arguments)
      : Loss(params, arguments...), marks(marks) {}

  // The bits of the columns past the end may be anything, since the loss masks those too.
  __device__ void absorb(Scores& scores, const Where<typename Loss::ColumnData>& where) {
    const int rows = params.own.size();
    const int column = min(where.first, where.end - 1);
    const C masked = masked_product(stats->scale);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const u32 word = marks[marks_at(min(layout.row(r), rows - 1), column, rows) + fresh_thread_index() % 4];
#pragma unroll
      for (int c = 0; c < N; ++c) {
        if (word >> c & 1) scores[r][c] = masked;
      }
    }
    Loss::absorb(scores, where);
  }
};

template <class Layout, class Epilogue, class Mask, bool Mutual, class Kept>
using GuidedLossForward = Guided<LossForward<Layout, Epilogue, Mask, Mutual, Kept>>;

template <class Layout, class Epilogue, class Mask, class T, bool Mutual, bool Scaled>
using GuidedLossDlogits = Guided<LossDlogits<Layout, Epilogue, Mask, T, Mutual, Scaled>>;

}  // namespace cupyops
