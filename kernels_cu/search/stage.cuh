// What a sweep needs to know of one row, and the Scaler (matmul/stage.cu) that finds it.
#pragma once
#include "search/rows.cuh"
#include "search/sweep.cuh"

namespace cupyops {

// X is the inputs' common type, and T that of the products: the same, or float16 for float.
template <class X, class T, class C = Compute<X>>
struct Scaling {
  C power;  // of two, which brings a row that is rounded into float16's range
  RowScale<C> scale;

  __device__ Scaling(C squares, i64 metric) {
    power = kSame<X, T> ? 1 : binade(InverseNorm<C>(squares, 0x1p-60).value);
    const C weight =
        metric == kCosine ? InverseNorm<C>(squares, kNormEps<C>).value : fma(C(0), squares, C(1));
    scale = {weight / power, metric == kCosine ? 0 : -squares / 2};
  }
};

// A row's fingerprint is the sum of these over its packs: 64 bits that equal rows share, and two others with
// a probability of about 2^-64. Equal rows need not have equal products, since a GEMM may sum them in
// different orders.
template <class C, int N>
__device__ u64 fingerprint_of(const Values<C, N>& pack, i64 column) {
  constexpr u64 kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  u64 sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    u64 x = pack[i] == 0 ? 0 : bit_cast<Choose<kSame<C, float>, u32, u64>>(pack[i]);
    x += (column + i + 1) * kOdd;
    x = (x ^ x >> 32) * kOdd;
    x = (x ^ x >> 29) * kOdd;
    sum += x ^ x >> 32;
  }
  return sum;
}

template <class X, class Row>
__device__ i64 fingerprint(const RowTeam<X>& rows, const Row& row) {
  u64 sum = 0;
  rows.for_packs([&](i64 column, const auto& pack) { sum += fingerprint_of(pack, column); }, row);
  return rows.team.sum(sum);
}

// Gives each row its RowScale and its id. With `Fingerprints` the ids are those, and none are given.
template <class X, class T, class Row, bool Fingerprints, class C = Compute<X>>
struct SearchScaler {
  static constexpr int N = kPackItems<X>;

  struct Params {
    Matrix input;
    Vector ids, mask;
    i64 padded_rows, metric;
    i64 negated;  // so that the least similar rows score highest
  };

  struct Measure {
    C squares;
    Choose<Fingerprints, u64, IntLike<C>> fingerprint;
  };

  const Params& params;
  i64 row;
  bool inside, leads;
  void* input;
  const void* given_ids;
  const bool* mask;  // may be null
  T* copy;           // may be null
  RowScale<C>* scales;
  i64* ids;  // may be null

  __device__ SearchScaler(const Params& params, i64 row, bool leads, void* input, const void* given_ids,
                          const bool* mask, T* copy, RowScale<C>* scales, i64* ids)
      : params(params),
        row(row),
        inside(row < params.input.rows),
        leads(leads),
        input(input),
        given_ids(given_ids),
        mask(mask),
        copy(copy),
        scales(scales),
        ids(ids) {}

  template <bool Dense>
  __device__ Values<C, N> load(i64 column, i64 width) const {
    return Row{params.input, input, row}.template load<X, N, Dense>(column, width);
  }

  __device__ static void add(Measure& measure, const Values<C, N>& pack, i64 column, bool in_row) {
    measure.squares += squares_of(pack);
    if (Fingerprints && in_row) measure.fingerprint += fingerprint_of(pack, column);
  }

  __device__ static Measure merge(const Measure& a, const Measure& b) {
    return {a.squares + b.squares, a.fingerprint + b.fingerprint};
  }

  __device__ C scale(const Measure& measure) const {
    const Scaling<X, T> scaling(measure.squares, params.metric);
    if (leads && row < params.padded_rows) {
      const bool kept = inside && (!mask || mask[row * params.mask.stride]);
      const C sign = !kept ? not_a_number<C>() : params.negated ? -1 : 1;
      scales[row] = {sign * scaling.scale.factor, sign * scaling.scale.shift};
      if (ids) ids[row] = Fingerprints || !inside ? measure.fingerprint : params.ids.read_id(given_ids, row);
    }
    return scaling.power;
  }

  __device__ T* target(i64 pitch) const { return copy ? copy + row * pitch : nullptr; }
};

}  // namespace cupyops
