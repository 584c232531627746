// A chunk: the part of a row that a team holds in registers, U packs of N items for each member.
// Unless it is Ragged, every array is dense along the row and every pack is whole and aligned.
#pragma once
#include "common/pack.cuh"
#include "row/op.cuh"

namespace cupyops {

// The columns that one thread holds.
template <int N>
struct Columns {
  i64 first;  // of pack 0
  int gap;    // between packs
  i64 length;
  int left = min(max(length - first, 0ll), 1ll << 30);  // 64-bit comparisons cost four times as much

  __device__ Columns moved(i64 by) const { return {first + by, gap, length}; }
  __device__ i64 of(int u) const { return first + u * gap; }
  __device__ bool any(int u) const { return u * gap < left; }
  __device__ Span<N> span(int u) const { return Span<N>::of(of(u), length); }
};

// Item i of a pack. 16-bit floats come straight from their word, or else the compiler unpacks all of them
// right behind the load, which takes twice the registers and waits for the data.
template <class Items>
__device__ auto widened(const Items& pack, int i) {
  return pack[i];
}

template <int N>
__device__ float widened(const Pack<bf16, N>& pack, int i) {
  return __uint_as_float(i % 2 ? pack.words[i / 2] & 0xffff0000u : u32(pack.words[i / 2]) << 16);
}

template <int N>
__device__ float widened(const Pack<f16, N>& pack, int i) {
  return bit_cast<f16>(u16(pack.words[i / 2] >> i % 2 * 16));
}

// One row of an input or an output.
template <class T, int N, bool Ragged>
struct Line {
  using Items = Pack<T, N>;

  T* row;
  i64 step;

  __device__ T* address(i64 column) const { return row + (Ragged || N == 1 ? column * step : column); }

  template <class C>
  __device__ Items load(const Columns<N>& columns, int u, C padding) const {
    const T* first = address(columns.of(u));
    return Ragged ? Items::load(first, columns.span(u), step, T(padding)) : Items::load(first);
  }

  template <class C>
  __device__ void store(const Columns<N>& columns, int u, const Values<C, N>& values) const {
    const auto pack = Items::rounded(values);
    Ragged ? pack.store(address(columns.of(u)), columns.span(u), step) : pack.store(address(columns.of(u)));
  }
};

// Stands for a pack of equal items.
template <class T>
struct Repeated {
  T value;

  __device__ T operator[](int) const { return value; }
};

// An array of type Repeated<T> has one value for each row.
template <class T, int N, bool Ragged>
struct Line<Repeated<T>, N, Ragged> {
  Repeated<T>* row;
  i64 step;

  template <class C>
  __device__ Repeated<C> load(const Columns<N>&, int, C) const {
    return {C(row->value)};
  }
};

template <int N, bool Ragged>
struct Line<Absent, N, Ragged> {
  using Items = Repeated<float>;

  Absent* row;
  i64 step;

  __device__ Items load(const Columns<N>&, int, float padding) const { return {padding}; }
  template <class C>
  __device__ void store(const Columns<N>&, int, const Values<C, N>&) const {}
};

// A Line with the packs that were last loaded from it.
template <class T, int N, int U, bool Ragged>
struct Held {
  Line<T, N, Ragged> line;
  typename Line<T, N, Ragged>::Items packs[U];

  template <class C>
  __device__ void load(const Columns<N>& columns, C padding) {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (columns.any(u)) packs[u] = line.load(columns, u, padding);
    }
  }
};

// The weight and the bias serve many rows, so they are in cache. They are loaded where an op uses them, and
// take no registers from the rows in flight.
template <class C, int N, int U, bool Ragged, class X, class Y = Absent, class Z = Absent,
          class Weight = Absent, class Bias = Absent>
struct Chunk {
  Columns<N> columns;
  Held<X, N, U, Ragged> x;
  Held<Y, N, U, Ragged> y;
  Held<Z, N, U, Ragged> z;
  Line<Weight, N, Ragged> weight;
  Line<Bias, N, Ragged> bias;

  __device__ void load(C padding) {
    x.load(columns, padding);
    y.load(columns, C(0));
    z.load(columns, C(0));
  }

  __device__ void advance(i64 chunks) { columns = columns.moved(chunks * U * columns.gap); }

  template <class Visit>
  __device__ void each_of_pack(int u, const Visit& visit) const {
    const auto weights = weight.load(columns, u, C(1));
    const auto biases = bias.load(columns, u, C(0));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto of = [i](const auto& pack) { return C(widened(pack, i)); };
      visit(Element<C>{of(x.packs[u]), of(y.packs[u]), of(z.packs[u]), of(weights), of(biases), columns.of(u),
                       i, u * N + i, !Ragged || columns.span(u).has(i)});
    }
  }

  template <class Visit>
  __device__ void each(const Visit& visit) const {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (columns.any(u)) each_of_pack(u, visit);
    }
  }

  // How many of the row's elements this thread holds.
  __device__ int count() const {
    int count = 0;
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (columns.any(u)) count += Ragged ? columns.span(u).end - columns.span(u).begin : N;
    }
    return count;
  }

  // x in one column of the row, or 0 if that is not this thread's.
  __device__ C pick(i64 column) const {
    C picked = 0;
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (u64(column) - u64(columns.of(u)) >= N) continue;
      each_of_pack(u, [&](const Element<C>& e) { picked = e.is_at(column) ? e.x : picked; });
    }
    return picked;
  }

  // Calls put(u, results) with the function's results for the N elements of each pack.
  template <class Function, class Put>
  __device__ void map(const Function& function, const Put& put) const {
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (!columns.any(u)) continue;
      Values<decltype(function(Element<C>{})), N> results;
      each_of_pack(u, [&](const Element<C>& e) { results[e.item] = function(e); });
      put(u, results);
    }
  }
};

}  // namespace cupyops
