// out = f(inputs), where some inputs are transposed: dense along the axis before the row.
//
// A block takes a square tile of the last two axes. A transposed input is loaded along its own dense
// axis and turned in shared memory. Either way, eight adjacent threads cover 128 contiguous bytes.
#include "map/operands.cuh"

namespace cupyops {

// Its last two strides are swapped in MapParams, so that it loads as a Dense operand of the mirrored tile.
template <class T, int Slot>
struct Transposed {
  T* data;
};

template <int N, int Side>
struct Tile {
  static constexpr int kPacksPerRow = Side / N;
  static constexpr int kPatchRows = kMapThreads / 8, kPatchesPerRow = kPacksPerRow / 8;
  static constexpr int kPacks = Side * kPacksPerRow / kMapThreads;  // of one thread

  __device__ static int row(int u) { return threadIdx.x / 8 + u / kPatchesPerRow * kPatchRows; }
  __device__ static int pack(int u) { return threadIdx.x % 8 + u % kPatchesPerRow * 8; }

  // Eight threads write to rows N apart. The xor sends them to different banks.
  __device__ static int slot(int row, int pack) { return row * kPacksPerRow + (pack ^ (row / N % 8)); }

  __device__ static uint4* memory() {
    __shared__ uint4 packs[Side * kPacksPerRow];
    return packs;
  }

  template <bool Ragged, int Axes>
  __device__ static auto places(const Strides<Axes>* strides, Index<Axes> index, i64 top, i64 left,
                                i64 height, i64 length) {
    Places<N, kPacks, Axes, Ragged> places{strides};
#pragma unroll
    for (int u = 0; u < kPacks; ++u) {
      const i64 y = index[Axes - 2] = top + row(u), x = index[Axes - 1] = left + pack(u) * N;
      places.index[u] = index;
      places.span[u] =
          Ragged && y < height ? Span<N>::of(x, length) : Span<N>::all_or_none(y < height && x < length);
    }
    return places;
  }
};

template <class T, int N, int Side>
struct Unturned {
  Values<Pack<T, N>, Tile<N, Side>::kPacks> packs;
};

template <class T, int N, int Side>
__device__ __forceinline__ auto exchange(const Unturned<T, N, Side>& x) {
  using Square = Tile<N, Side>;
  T* tile = reinterpret_cast<T*>(Square::memory());
#pragma unroll
  for (int u = 0; u < Square::kPacks; ++u) {
    const int across = Square::row(u);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      tile[Square::slot(Square::pack(u) * N + i, across / N) * N + across % N] = x.packs[u].item(i);
    }
  }
  __syncthreads();
  Values<Pack<T, N>, Square::kPacks> packs;
#pragma unroll
  for (int u = 0; u < Square::kPacks; ++u) {
    packs[u] = Pack<T, N>::load(tile + Square::slot(Square::row(u), Square::pack(u)) * N);
  }
  __syncthreads();  // the next transposed input uses the same memory
  return packs;
}

template <int Side, class Where, class Operand>
__device__ __forceinline__ auto load_tile(const Where& places, const Where&, Operand x) {
  return places.load(x);
}

template <int Side, class Where, class T, int Slot>
__device__ __forceinline__ auto load_tile(const Where&, const Where& mirrored, Transposed<T, Slot> x) {
  return Unturned<T, Where::kItems, Side>{mirrored.load(Dense<T, Slot>{x.data})};
}

template <class Op, int N, int Side, bool Ragged, int Axes, int Arrays, class T, class Second,
          class... Inputs>
__global__ void __launch_bounds__(kMapThreads)
    map_tiles(const __grid_constant__ MapParams<Axes, Arrays> params, Dense<T, 0> first, Second second,
              Inputs... inputs) {
  using Square = Tile<N, Side>;
  const Index<Axes> tile = params.shape.unravel(blockIdx.x);
  const i64 top = tile[Axes - 2] * Side, left = tile[Axes - 1] * Side;
  const auto places =
      Square::template places<Ragged>(params.strides, tile, top, left, params.height, params.length);
  const auto mirrored =
      Square::template places<Ragged>(params.strides, tile, left, top, params.length, params.height);
  finish<Op>(places, first, second, load_tile<Side>(places, mirrored, inputs)...);
}

}  // namespace cupyops
