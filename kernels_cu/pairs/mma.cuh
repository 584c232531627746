// Tensor cores and asynchronous copies, from sm_80 on. Shared memory goes by its 32-bit addresses.
#pragma once
#include "common/team.cuh"

namespace cupyops {

// Four 8 x 8 matrices of 16-bit values. Of each, lane l holds row l / 4, columns 2 (l % 4) and the next.
// As the left operand of a product they are its top left, bottom left, top right and bottom right.
using Fragment = Values<u32, 4>;

// 16 x 8 sums. Lane l holds columns 2 (l % 4) and the next, of row l / 4 and then of the row 8 below.
using Accumulator = Values<float, 4>;

// threadIdx.x, read anew. What is derived from it is not hoisted out of a loop, and so holds no register
// there.
__device__ __forceinline__ u32 fresh_thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Lanes 8 i to 8 i + 7 give the addresses of the rows of matrix i.
__device__ __forceinline__ Fragment load_fragment(u32 address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(address)
               : "memory");
  return f;
}

__device__ __forceinline__ Fragment load_transposed_fragment(u32 address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(address)
               : "memory");
  return f;
}

#define CUPYOPS_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(top), "r"(bottom))

// sums += a b, where `top` and `bottom` are the transposes of the halves of the 16 x 8 matrix b.
template <class T>
__device__ __forceinline__ void multiply_add(Accumulator& sums, const Fragment& a, u32 top, u32 bottom) {
  if constexpr (kSame<T, f16>) {
    CUPYOPS_MMA("f16");
  } else {
    CUPYOPS_MMA("bf16");
  }
}

#undef CUPYOPS_MMA

// 16 bytes, past L1. If not `inside`, it reads nothing and writes zeros.
__device__ __forceinline__ void start_pack_copy(u32 target, const void* source, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target),
               "l"(__cvta_generic_to_global(source)), "r"(inside ? 16 : 0)
               : "memory");
}

template <class T>
__device__ __forceinline__ void start_copy(u32 target, const T* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target),
               "l"(__cvta_generic_to_global(source)), "n"(sizeof(T))
               : "memory");
}

// Waits for the copies of the whole block.
__device__ __forceinline__ void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Rows of 16-bit values in shared memory. Pack p of row r lies at p ^ (r % 8), so that eight consecutive
// rows keep any one pack in different banks: neither the copies nor ldmatrix meet a conflict.
template <int Width>
struct SharedRows {
  static_assert(Width % 64 == 0);
  static constexpr int kRowBytes = 2 * Width;

  u32 address;

  // Of the pack `pack` + `more_packs` in the row `row` + `more_rows`. The first of each differs between
  // lanes and the second is a constant, which the instruction adds. `pack` shares no bit with `more_packs`.
  __device__ u32 at(u32 row, u32 pack, int more_rows, int more_packs) const {
    const u32 lane_part = (row * kRowBytes + (pack ^ row % 8) * 16) ^ more_packs % 8 * 16;
    return address + lane_part + (more_rows * kRowBytes + more_packs / 8 * 128);
  }

  // `Rows` rows, with zeros from row `count` on. Eight threads take 128 bytes of a row.
  template <int Rows, int Threads, class T>
  __device__ void start_fill(const T* source, int count) const {
    const u32 thread = fresh_thread_index(), row = thread / 8, pack = thread % 8;
    source += row * Width + pack * 8;
#pragma unroll
    for (int r = 0; r < Rows; r += Threads / 8) {
#pragma unroll
      for (int p = 0; p < Width / 8; p += 8) {
        start_pack_copy(at(row, pack, r, p), source + r * Width + p * 8, int(row) < count - r);
      }
    }
  }

  // Three views of the 16 x 16 square whose corner is at (16 down, 16 across).
  __device__ Fragment as_left(int down, int across) const {
    const u32 lane = threadIdx.x % kWarp;
    return load_fragment(at(lane % 16, lane / 16, 16 * down, 2 * across));
  }

  // Two right operands, the transposes of its upper and of its lower eight rows.
  __device__ Fragment as_right_transposed(int down, int across) const {
    const u32 lane = threadIdx.x % kWarp;
    return load_fragment(at(lane % 8 + lane / 16 * 8, lane / 8 % 2, 16 * down, 2 * across));
  }

  // Two right operands, its left and its right eight columns.
  __device__ Fragment as_right(int down, int across) const {
    const u32 lane = threadIdx.x % kWarp;
    return load_transposed_fragment(at(lane % 16, lane / 16, 16 * down, 2 * across));
  }
};

}  // namespace cupyops
