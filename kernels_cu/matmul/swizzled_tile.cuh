// A tile of an operand in shared memory: filled by tensor copies, and read by wgmma.
#pragma once
#include "matmul/pipeline.cuh"
#include "matmul/wgmma.cuh"

namespace cupyops {

// A CUtensorMap of a matrix whose lines are dense. Its box is 64 items of some lines, with the 128-byte
// swizzle.
struct alignas(64) TensorMap {
  char opaque[128];

  // Zeros fill what lies outside the matrix.
  __device__ void start_copy(u32 target, int item, int line, Mbarrier& full) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
        "[%4];" ::"r"(target),
        "l"(this), "r"(item), "r"(line), "r"(shared_address(&full))
        : "memory");
  }
};

// `Rows` by `Depth` 16-bit items. A line is what is dense in global memory: a row, or with `Transposed` one
// item of all the rows. The tile is cut across its lines into panels 64 items wide, which is the swizzle's
// width. One copy fills some lines of one panel.
template <int Rows, int Depth, bool Transposed>
struct alignas(1024) SwizzledTile {
  static constexpr int kLineBytes = 128;
  static constexpr int kPanelBytes = (Transposed ? Depth : Rows) * kLineBytes;

  char bytes[2 * Rows * Depth];

  // Starts to copy `Count` of the operand's rows from `first` on, and from its item `k` on, to the tile's
  // rows from `row` on. The map's box must have `Count` lines, or `Depth` if it is transposed.
  template <int Count>
  __device__ void start_fill(int row, const TensorMap& map, int first, int k, Mbarrier& full) {
    static_assert((Transposed ? Count : Depth) % 64 == 0);
    const u32 target = shared_address(this) + (Transposed ? row / 64 * kPanelBytes : row * kLineBytes);
#pragma unroll
    for (int i = 0; i < (Transposed ? Count : Depth); i += 64) {
      map.start_copy(target + i / 64 * kPanelBytes, (Transposed ? first : k) + i, Transposed ? k : first,
                     full);
    }
  }

  // As A or B of A Bᵀ: the rows from 64 `group` on, and the items from 16 k on.
  __device__ auto as_factor(int group, int k) const { return sixteen<Transposed>(group, k); }
  // As B of A B: the rows from 16 k on, and all their items.
  __device__ auto as_summand(int k) const { return sixteen<!Transposed>(0, k); }

 private:
  // Sixteen lines with `Across`, and else sixteen items of each line.
  template <bool Across>
  __device__ Descriptor<Across> sixteen(int group, int k) const {
    constexpr u64 kSwizzle128 = 1ull << 62;
    constexpr u64 kEightLines = u64(8 * kLineBytes / 16) << 32;
    constexpr u32 kNextPanel = (Across ? kPanelBytes / 16 : 1) << 16;
    const u32 start =
        shared_address(this) % (1 << 18) / 16 + group * (Across ? kPanelBytes : 64 * kLineBytes) / 16;
    const u32 step = Across ? 16 * k * kLineBytes : k / 4 * kPanelBytes + k % 4 * 32;
    return {kSwizzle128 | kEightLines | (start + (kNextPanel + step / 16))};
  }
};

}  // namespace cupyops
