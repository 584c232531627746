// The mainloop for at most 16 rows of A, whose speed is that of reading B once. It serves every type and
// architecture.
//
// A stays in shared memory. B goes from global memory straight to registers, in its own type, and the loads
// run one step ahead. Each warp multiplies 32 rows of B by all of A, and sums their squares on the way. The
// scores then change hands in shared memory, so that one warp has all the scores of a row of A.
//
// Every row of B is summed in the same order, so equal rows get equal scores wherever they lie.
//
// In place of `fetch`, its consumer has describe(data, i, slice, squares), which gets the squared norm of the
// slice's column i.
#pragma once
#include "matmul/codes.cuh"
#include "matmul/consumer.cuh"
#include "matmul/mma.cuh"

namespace cupyops {

constexpr int kStreamRows = 16;
// Adjacent lanes that take turns with the packs of a row. Each lane has as many rows.
constexpr int kQuad = 4;

// From a part of each of a quad's four sums, the whole of sum number `lane % 4`. All four are added up in the
// same order.
template <class C>
__device__ __forceinline__ C own_total(const Values<C, kQuad>& parts) {
  const auto trade = [](C low, C high, int bit) {
    const bool upper = threadIdx.x & bit;
    const C kept = upper ? high : low;
    const C given = upper ? low : high;
    return kept + shuffle_xor(given, bit);
  };
  return trade(trade(parts[0], parts[1], 1), trade(parts[2], parts[3], 1), 2);
}

// A warp's products of A with 32 rows of B. A lane brings one pack of each of the rows 8 j + lane / 4.
// `a` is the same place in the first row of A, of which `rows` are there: a multiple of four.
template <class A, class B, bool TensorCores, class C>
struct StreamProducts {
  static constexpr int N = kPackItems<B>;
  Values<C, kQuad> sums[kStreamRows] = {};

  __device__ void add(const A* a, int pitch, int rows, const Values<Pack<B>, kQuad>& b) {
#pragma unroll
    for (int r = 0; r < kStreamRows; ++r) {
      if (r % 4 == 0 && r >= rows) break;
      const auto left = Pack<A, N>::load(a + r * pitch);
#pragma unroll
      for (int i = 0; i < kQuad * N; ++i) {
        C& sum = sums[r][i % kQuad];
        sum = fma(left[i / kQuad], number_at<C>(b[i % kQuad], i / kQuad), sum);
      }
    }
  }

  __device__ void store(C* scores, int pitch, int rows) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int r = 0; r < kStreamRows; ++r) {
      if (r % 4 == 0 && r >= rows) break;
      scores[r * pitch + lane % kQuad * 8 + lane / kQuad] = own_total(sums[r]);
    }
  }
};

// A product does not depend on the order of its items if A and B have the same one. So the words of a pack
// serve as fragments as they are, and B needs no trip through shared memory.
template <class T>
struct StreamProducts<T, T, true, float> {
  Values<Values<float, 2 * kQuad>, 2> sums{};

  __device__ void add(const T* a, int pitch, int rows, const Values<Pack<T>, kQuad>& b) {
    const int row = threadIdx.x % kWarp / kQuad;
    const auto upper = Pack<T>::load(a + min(row, rows - 1) * pitch);
    const auto lower = Pack<T>::load(a + min(row + 8, rows - 1) * pitch);
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
      const Fragment left{upper.words[w], lower.words[w], upper.words[w + 1], lower.words[w + 1]};
#pragma unroll
      for (int j = 0; j < kQuad; j += 2) {
        const Fragment right{b[j].words[w], b[j].words[w + 1], b[j + 1].words[w], b[j + 1].words[w + 1]};
        multiply_add<T, 1>(sums, j / 2, {left}, right);
      }
    }
  }

  __device__ void store(float* scores, int pitch, int) const {
    const int lane = threadIdx.x % kWarp;
    scores += lane / kQuad * pitch + lane % kQuad * 2;
#pragma unroll
    for (int i = 0; i < 2 * kQuad; ++i) {
      const int r = i / kQuad;
      const int j = i % kQuad;
      *reinterpret_cast<float2*>(scores + 8 * r * pitch + 8 * j) = {sums[r][2 * j], sums[r][2 * j + 1]};
    }
  }
};

// int8 converts exactly, and one pack of it makes two of T.
template <class T>
struct StreamProducts<T, i8, true, float> : StreamProducts<T, T, true, float> {
  __device__ void add(const T* a, int pitch, int rows, const Values<Pack<i8>, kQuad>& b) {
#pragma unroll
    for (int half = 0; half < 16; half += 8) {
      Values<Pack<T>, kQuad> converted;
#pragma unroll
      for (int i = 0; i < kQuad * 4; ++i) {
        converted[i / 4].words[i % 4] = pair_at<T>(b[i / 4].words[half / 4 + i % 4 / 2], i % 2 * 2);
      }
      StreamProducts<T, T, true, float>::add(a + half, pitch, rows, converted);
    }
  }
};

// Counts the bits that differ. A count is slow, so no row of A that is only padding gets one.
template <>
struct StreamProducts<Bits, Bits, false, float> {
  int queries, width;  // in bits
  Values<int, kQuad> differing[kStreamRows] = {};

  __device__ void add(const Bits* a, int pitch, int, const Values<Pack<Bits>, kQuad>& b) {
#pragma unroll
    for (int r = 0; r < kStreamRows; ++r) {
      if (r >= queries) break;
      const auto left = Pack<Bits>::load(a + r * pitch);
#pragma unroll
      for (int i = 0; i < kQuad * 4; ++i)
        differing[r][i / 4] += __popc(left.words[i % 4] ^ b[i / 4].words[i % 4]);
    }
  }

  __device__ void store(float* scores, int pitch, int rows) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int r = 0; r < kStreamRows; ++r) {
      if (r % 4 == 0 && r >= rows) break;
      scores[r * pitch + lane % kQuad * 8 + lane / kQuad] = width - 2 * own_total(differing[r]);
    }
  }
};

// The rows of A are whole, aligned packs. Those of B are whole, aligned runs of `AccessBytes`.
template <class A, class B, int AccessBytes, bool TensorCores>
struct Stream {
  using Item = void;
  static constexpr bool kBits = kSame<B, Bits>;
  using C = Choose<kBits, float, Compute<A>>;
  using Layout = ScoreLayout<C, 8, kWarp, 2, 8>;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = TensorCores ? 2 : 1;
  // A step takes 128 bytes of each row, so a block has 32 KB in flight.
  static constexpr int N = kPackItems<B>;
  static constexpr int kStepPacks = 2;
  static constexpr int kDepth = kStepPacks * kQuad * N;
  static constexpr int kColumns = Layout::kColumns, kScorePitch = kColumns + 8;  // which spreads the banks
  static_assert(Layout::kBlockRows == kStreamRows && kColumns == kThreads);

  using Step = Values<Values<Pack<B>, kQuad>, kStepPacks>;

  // The rows of A follow it.
  template <class ColumnData>
  struct alignas(128) Memory {
    C scores[kStreamRows * kScorePitch];
    ColumnData data;
  };

  template <class Consumer>
  __device__ static void run(const MatmulShape& shape, const void* a, const void* b, Consumer& consumer) {
    using ColumnData = typename Consumer::ColumnData;
    auto& memory = dynamic_shared<Memory<ColumnData>>();
    SliceCursor<kColumns, false> cursor(shape);
    if (cursor.done()) return;
    Step next = load_step(shape, static_cast<const B*>(b), cursor, 0);

    const int width = shape.width;
    const int rows = (int(shape.rows) + 3) / 4 * 4;
    // Adjacent rows start 64 bytes apart in the banks.
    const int pitch = (width + kDepth - 1) / kDepth * kDepth + 64 / sizeof(A);
    A* const held = reinterpret_cast<A*>(&memory + 1);
    hold(held, pitch, rows, shape, static_cast<const A*>(a));

    const int warp = consumer.layout.warp;
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (; !cursor.done(); cursor.advance()) {
      StreamProducts<A, B, TensorCores, C> products;
      if constexpr (kBits) products = {int(shape.rows), 8 * width};
      Values<C, kQuad> squares{};
#pragma unroll 1
      for (int k = 0; k < width; k += kDepth) {
        const Step step = next;
        const bool last = k + kDepth >= width;
        const Slice slice{last ? cursor.first + kColumns : cursor.first, cursor.end};
#pragma unroll
        for (int p = 0; p < kStepPacks; ++p) {
          // Sums in double leave no registers for two whole steps, so there one pack is used up first.
          if (p == (sizeof(C) == 8 ? 1 : 0)) {
            next = load_step(shape, static_cast<const B*>(b), slice, last ? 0 : k + kDepth);
          }
          if constexpr (!kBits) add_squares(squares, step[p]);
          products.add(held + k + (p * kQuad + lane % kQuad) * N, pitch, rows, step[p]);
        }
      }
      __syncthreads();  // the slice before has been used
      products.store(memory.scores + warp * kWarp, kScorePitch, rows);
      consumer.describe(memory.data, warp * kWarp + lane % kQuad * 8 + lane / kQuad, cursor,
                        own_total(squares));
      __syncthreads();
      auto scores = own_scores(memory.scores, consumer.layout, rows);
      consumer.absorb(scores, Where<ColumnData>{cursor, memory.data});
    }
  }

 private:
  // Copies A, and pads it with zeros.
  __device__ static void hold(A* held, int pitch, int rows, const MatmulShape& shape, const A* a) {
#pragma unroll 1
    for (int r = threadIdx.x / kWarp; r < rows; r += Layout::kWarps) {
      for (int k = threadIdx.x % kWarp * kPackItems<A>; k < pitch; k += kWarp * kPackItems<A>) {
        const bool inside = r < shape.rows && k < shape.width;
        *reinterpret_cast<uint4*>(held + r * pitch + k) =
            inside ? *reinterpret_cast<const uint4*>(a + r * shape.a_stride + k) : uint4{};
      }
    }
    __syncthreads();
  }

  // The thread's packs of a slice, from the item `k` on. What lies outside is not read, and is zero.
  __device__ static Step load_step(const MatmulShape& shape, const B* b, Slice slice, int k) {
    constexpr int kItems = AccessBytes / sizeof(B);
    constexpr int kAccesses = N / kItems;
    using Access = Pack<B, kItems>;
    const int row = slice.first + threadIdx.x / kWarp * kWarp + threadIdx.x % kWarp / kQuad;
    k += threadIdx.x % kQuad * N;
    b += row * shape.b_stride + k;
    Step step;
#pragma unroll
    for (int j = 0; j < kQuad; ++j, b += 8 * shape.b_stride) {
      const int left = row + 8 * j < slice.end ? int(shape.width) - k : 0;
#pragma unroll
      for (int p = 0; p < kStepPacks; ++p) {
        Values<Access, kAccesses> parts;
#pragma unroll
        for (int i = 0; i < kAccesses; ++i) {
          const int item = p * kQuad * N + i * kItems;
          parts[i] = item < left ? Access::load(b + item) : Access{};
        }
        step[p][j] = bit_cast<Pack<B>>(parts);
      }
    }
    return step;
  }

  __device__ static void add_squares(Values<C, kQuad>& squares, const Values<Pack<B>, kQuad>& packs) {
    if constexpr (kSame<B, i8>) {
#pragma unroll
      for (int j = 0; j < kQuad; ++j) squares[j] += squares_of(packs[j]);
    } else {
#pragma unroll
      for (int i = 0; i < kQuad * N; ++i) {
        const C x = packs[i % kQuad][i / kQuad];
        squares[i % kQuad] = fma(x, x, squares[i % kQuad]);
      }
    }
  }

  __device__ static typename Layout::Scores own_scores(const C* all, const Layout& layout, int rows) {
    typename Layout::Scores scores;
#pragma unroll
    for (int r = 0; r < Layout::kThreadRows; ++r) {
      const C* const row = all + min(layout.row(r), rows - 1) * kScorePitch;
#pragma unroll
      for (int c = 0; c < Layout::kThreadColumns; ++c) scores[r][c] = Layout::of_column(row, c);
    }
    return scores;
  }
};

}  // namespace cupyops
