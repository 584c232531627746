// The contract between a mainloop, which makes the scores A Bᵀ, and a consumer, which uses them in registers.
//
// A thread block owns some rows of A, and blockIdx.y picks a split of the rows of B, which are the scores'
// columns. A split may be empty. The mainloop hands the split over one slice of columns at a time, by default
// in ascending order. A consumer is a struct that derives from Consumer<Layout>, with
//
//   Params, and a constructor of (params, the launch's further arguments...)
//   ColumnData                          what it needs in shared memory for the columns of one slice
//   fetch(data, i, slice, copy)         fills in the slice's column i, with calls of copy(target, source)
//   start()                             before the first slice
//   absorb(scores, where)               uses this thread's scores of one slice, and may overwrite them
//   finish()                            after the last slice
//
// The warps of the Layout call start, absorb and finish, and must not wait for each other. Other threads may
// call fetch, on a consumer that has only been constructed. A score past the last column is 0 unless its row
// is not finite, and so is a fused one past the last row. Past a segment's end it may be anything. The
// consumer must leave them out.
#pragma once
#include "common/pack.cuh"
#include "common/team.cuh"

namespace cupyops {

// threadIdx.x, read anew. Values derived from it are not hoisted out of a loop, so they hold no register.
__device__ __forceinline__ u32 fresh_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Which scores of a slice a thread holds: R rows by N columns. `Lanes` adjacent lanes share a row, and take
// turns with pairs of columns. With four lanes this is the layout of the tensor cores' accumulators.
template <class Real, int Warps, int Lanes, int R, int N>
struct ScoreLayout {
  using C = Real;
  using Scores = Values<Values<C, N>, R>;

  static constexpr int kWarps = Warps;
  static constexpr int kLanes = Lanes;
  static constexpr int kThreadRows = R;
  static constexpr int kThreadColumns = N;
  static constexpr int kRowStep = kWarp / Lanes;  // between a thread's rows
  static constexpr int kWarpRows = kRowStep * R;
  static constexpr int kBlockRows = Warps * kWarpRows;
  static constexpr int kColumns = Lanes * N;

  // The shuffle tells the compiler that this is uniform, which keeps it out of the threads' registers.
  int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);

  // Rows of A, perhaps past its end.
  __device__ int warp_row() const { return blockIdx.x * kBlockRows + warp * kWarpRows; }
  __device__ int row(int r) const { return warp_row() + fresh_thread_index() % kWarp / Lanes + kRowStep * r; }

  // The place of the thread's column c in a slice.
  __device__ static int column(int c, u32 lane = threadIdx.x) {
    return lane % Lanes * 2 + c / 2 * (2 * Lanes) + c % 2;
  }

  // The item of the thread's column c, of an array in ColumnData. Two neighbours come in one load.
  template <class Item>
  __device__ static Item of_column(const Item* items, int c) {
    return Pack<Item, 2>::load(items + column(c - c % 2)).item(c % 2);
  }

  __device__ static bool leads_row() { return threadIdx.x % Lanes == 0; }
};

template <class Memory>
__device__ Memory& dynamic_shared() {
  extern __shared__ __align__(128) uint4 mainloop_memory[];
  return *reinterpret_cast<Memory*>(mainloop_memory);
}

struct MatmulShape {
  i64 rows, columns;
  i64 width;               // of A and B, in whole packs
  i64 a_stride, b_stride;  // the leading dimensions
  i64 per_split;           // columns, in whole segments if there are any
  i64 segment;
};

// The columns from `first` on. Those from `end` on lie outside the split, or outside the segment.
struct Slice {
  int first, end;
};

template <class ColumnData>
struct Where : Slice {
  ColumnData& data;
};

// Steps through the slices of this block's split. Past the last one, slices are empty.
template <int Columns, bool Segmented>
struct SliceCursor : Slice {
  const MatmulShape& shape;
  int split_end;

  __device__ explicit SliceCursor(const MatmulShape& shape) : shape(shape) {
    first = min(blockIdx.y * shape.per_split, shape.columns);
    split_end = min(first + shape.per_split, shape.columns);
    end = Segmented ? min(first + shape.segment, i64(split_end)) : split_end;
  }

  __device__ bool done() const { return first >= split_end; }

  __device__ void advance() {
    first += Columns;
    if (Segmented && first >= end) {
      first = end;
      end = min(end + shape.segment, i64(split_end));
    }
  }
};

template <class Layout>
struct Consumer {
  using C = typename Layout::C;
  using Scores = typename Layout::Scores;
  static constexpr int R = Layout::kThreadRows;
  static constexpr int N = Layout::kThreadColumns;
  // Whether the columns come in segments of one length, each of which starts a new slice.
  static constexpr bool kSegmented = false;
  // Whether the warps leave results in the ColumnData. Once all have absorbed the slice, some thread calls
  // merge_column(data, i, slice) for each of its columns, as it would call fetch.
  static constexpr bool kMergesColumns = false;
  // Whether it calls where.accumulate, for each 16 columns and with its member `sums`. Only the resident
  // mainloops offer that, and the sums are ready only in finish.
  static constexpr bool kAccumulates = false;

  Layout layout;
};

template <class Consumer>
struct MatmulParams {
  MatmulShape shape;
  typename Consumer::Params consumer;
};

// A consumer with a member `slices(shape)` gives the fused mainloops a cursor of its own. In a K loop, only
// its Slice may change as it advances.
template <int Columns, class Consumer>
__device__ auto slices_of(const Consumer& consumer, const MatmulShape& shape, int)
    -> decltype(consumer.slices(shape)) {
  return consumer.slices(shape);
}
template <int Columns, class Consumer>
__device__ auto slices_of(const Consumer&, const MatmulShape& shape, long) {
  return SliceCursor<Columns, Consumer::kSegmented>(shape);
}

}  // namespace cupyops
