// The caller's own arrays. Their types are run-time values, so that mixing them needs no further kernels.
#pragma once
#include "common/pack.cuh"

namespace cupyops {

// A kernel that passes its arguments on takes each array as void*, and the receiver names its type.
struct AnyPointer {
  void* address;

  template <class T>
  __device__ operator T*() const {
    return static_cast<T*>(address);
  }
};

__device__ inline AnyPointer typed(void* address) { return {address}; }
__device__ inline float typed(float x) { return x; }
__device__ inline double typed(double x) { return x; }

template <class T, class C>
__device__ void put(T& item, C value) {
  item = T(value);
}

// A vector, or a scalar with stride 0. `type` is a position in _TYPE_CODES of matmul/arrays.py.
struct Vector {
  i64 type, stride;

  template <class Visit>
  __device__ auto as_float(void* data, const Visit& visit) const {
    switch (type) {
      case 0:
        return visit(static_cast<f16*>(data));
      case 1:
        return visit(static_cast<bf16*>(data));
      case 2:
        return visit(static_cast<float*>(data));
      default:
        return visit(static_cast<double*>(data));
    }
  }

  template <class C>
  __device__ C read(void* data, i64 index = 0) const {
    return as_float(data, [&](auto* items) { return C(items[index * stride]); });
  }

  template <class C>
  __device__ void write(void* data, i64 index, C value) const {
    as_float(data, [&](auto* items) { put(items[index * stride], value); });
  }

  __device__ i64 read_id(const void* data, i64 index, i64 offset = 0) const {
    index = index * stride + offset;
    switch (type) {
      case 4:
        return static_cast<const i8*>(data)[index];
      case 5:
        return static_cast<const u8*>(data)[index];
      case 6:
        return static_cast<const i16*>(data)[index];
      case 7:
        return static_cast<const u16*>(data)[index];
      case 8:
        return static_cast<const i32*>(data)[index];
      case 9:
        return static_cast<const u32*>(data)[index];
      default:
        return static_cast<const i64*>(data)[index];
    }
  }
};

template <class T>
constexpr i64 kTypeCode = kSame<T, f16>     ? 0
                          : kSame<T, bf16>  ? 1
                          : kSame<T, float> ? 2
                                            : 3;

// A pack of a row that is made of whole, aligned packs; zeros past its end.
template <int N, class T>
__device__ Values<Compute<T>, N> dense_pack(const T* row, i64 column, i64 width) {
  Pack<T, N> pack{};
  if (int(column) < int(width)) pack = Pack<T, N>::load(row + column);
  Values<Compute<T>, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (kSame<T, bf16>) {  // one instruction, where the compiler would take two for the upper half
      values[i] = __uint_as_float(i % 2 ? pack.words[i / 2] & 0xffff0000u : pack.words[i / 2] << 16);
    } else {
      values[i] = pack[i];
    }
  }
  return values;
}

struct Matrix {
  i64 rows, row_stride;
  Vector items;

  __device__ i64 read_id(const void* data, i64 row, i64 column) const {
    return items.read_id(data, column, row * row_stride);
  }

  // N items of a row, with zeros past its end. One access if they are dense and of the inputs' common type T.
  // With `Dense`, the host has made sure that all rows are whole, aligned packs of T.
  template <class T, int N, bool Dense = false>
  __device__ Values<Compute<T>, N> load(void* data, i64 row, i64 column, i64 width) const {
    if constexpr (Dense) return dense_pack<N>(static_cast<T*>(data) + row * row_stride, column, width);
    const Span<N> span = Span<N>::of(column, width);
    const i64 offset = row * row_stride + column * items.stride;
    Values<Compute<T>, N> values;
    if (const T* first = static_cast<T*>(data) + offset; is_pack<T>(first, span)) {
      const auto pack = Pack<T, N>::load(first);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = pack[i];
    } else {
      items.as_float(data, [&](auto* all) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = span.has(i) ? Compute<T>(all[offset + i * items.stride]) : 0;
      });
    }
    return values;
  }

  template <class T, int N, bool Dense = false>
  __device__ void store(void* data, i64 row, i64 column, i64 width,
                        const Values<Compute<T>, N>& values) const {
    if constexpr (Dense) {
      T* const first = static_cast<T*>(data) + row * row_stride;
      if (int(column) < int(width)) Pack<T, N>::rounded(values).store(first + column);
      return;
    }
    const Span<N> span = Span<N>::of(column, width);
    const i64 offset = row * row_stride + column * items.stride;
    if (T* first = static_cast<T*>(data) + offset; is_pack<T>(first, span)) {
      return Pack<T, N>::rounded(values).store(first);
    }
    items.as_float(data, [&](auto* all) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (span.has(i)) put(all[offset + i * items.stride], values[i]);
      }
    });
  }

  template <class T, int N>
  __device__ bool is_pack(const T* first, Span<N> span) const {
    return items.type == kTypeCode<T> && items.stride == 1 && span.whole() && Pack<T, N>::aligned(first);
  }
};

struct MatrixRow {
  const Matrix& matrix;
  void* data;
  i64 row;

  template <class T, int N, bool Dense = false>
  __device__ Values<Compute<T>, N> load(i64 column, i64 width) const {
    return matrix.load<T, N, Dense>(data, row, column, width);
  }
};

// A row is divided by its norm, or by this if that is smaller.
template <class C>
constexpr C kNormEps = 1e-8;

template <class C, int N>
__device__ C squares_of(const Values<C, N>& pack) {
  C sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fma(pack[i], pack[i], sum);
  return sum;
}

}  // namespace cupyops
