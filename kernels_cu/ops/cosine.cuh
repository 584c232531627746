// Unit rows, cosines, and the losses made of one cosine. Parameter 0 is eps.
#pragma once
#include "row/op.cuh"

namespace cupyops {

// For ops whose Stats are the first K of x . x, x . y and y . y.
//
// Squares underflow long before their roots do. So a part of x or y that is tiny is first lifted by a power
// of two, and its sums are lowered again if they are merged with those of a part that is not.
template <class C, int K>
struct Products : RowOp<C> {
  enum { kXX, kXY, kYY };
  static constexpr C kTinySquares = kSame<C, float> ? 0x1p-80 : 0x1p-800;
  static constexpr C kLift =
      kSame<C, float> ? 0x1p86 : 0x1p622;  // lifts the least normal number to their root

  using Flags = Choose<kSame<C, float>, u32, u64>;
  static constexpr Flags kOfX = 1, kOfY = 2;
  struct Stats {
    Values<C, K> sums;
    Flags unlifted;

    __device__ C lift(Flags input) const { return unlifted & input ? 1 : kLift; }
  };

  template <class Chunk>
  __device__ static Values<C, K> sums_of(const Chunk& chunk, C x_lift, C y_lift) {
    Values<C, K> sums{};
    chunk.each([&](const Element<C>& e) {
      const C x = e.x * x_lift, y = e.y * y_lift, terms[] = {x * x, x * y, y * y};
#pragma unroll
      for (int k = 0; k < K; ++k) sums[k] += terms[k];
    });
    return sums;
  }

  template <class Chunk>
  __device__ static Stats gather(const Chunk& chunk) {
    Stats stats{sums_of(chunk, 1, 1), kOfX | kOfY};
    if (stats.sums[kXX] < kTinySquares) stats.unlifted ^= kOfX;
    if constexpr (K > kYY) {
      if (stats.sums[kYY] < kTinySquares) stats.unlifted ^= kOfY;
    }
    if (stats.unlifted != (kOfX | kOfY)) stats.sums = sums_of(chunk, stats.lift(kOfX), stats.lift(kOfY));
    return stats;
  }

  __device__ static Values<C, K> lowered(Values<C, K> sums, Flags inputs) {
    const C x = inputs & kOfX ? 1 / kLift : 1, y = inputs & kOfY ? 1 / kLift : 1;
#pragma unroll
    for (int k = 0; k < K; ++k) sums[k] = sums[k] * (k == kYY ? y : x) * (k == kXX ? x : y);
    return sums;
  }

  __device__ static Stats merge(const Stats& a, const Stats& b) {
    if (a.unlifted == b.unlifted) return {a.sums + b.sums, a.unlifted};
    const Flags unlifted = a.unlifted | b.unlifted;
    return {lowered(a.sums, unlifted ^ a.unlifted) + lowered(b.sums, unlifted ^ b.unlifted), unlifted};
  }

  // An InverseNorm of x or y as it is stored, and the `lifted` value that goes with the sums.
  struct Inverse : InverseNorm<C> {
    C lifted;

    __device__ Inverse(C squares, C lift, C eps) : InverseNorm<C>(squares, eps * lift), lifted(this->value) {
      this->value *= lift;
      this->for_gradient *= lift;
    }
  };

  __device__ static Inverse inverse_of_x(const Stats& stats, C eps) {
    return {stats.sums[kXX], stats.lift(kOfX), eps};
  }
  __device__ static Inverse inverse_of_y(const Stats& stats, C eps) {
    return {stats.sums[kYY], stats.lift(kOfY), eps};
  }
};

// x / max(|x|, eps)
template <class C>
struct Normalize : Products<C, 1> {
  C eps;

  __device__ explicit Normalize(const Row<C>& row) : eps(row.parameters[0]) {}

  __device__ auto finish(const typename Normalize::Stats& stats) const {
    const C inverse = this->inverse_of_x(stats, eps).value;
    return [=](const Element<C>& e) { return Values<C, 3>{e.x * inverse}; };
  }
};

// (y - u (u . y)) / |x|, for the unit row u and the incoming gradient y.
template <class C>
struct NormalizeBackward : Products<C, 2> {
  C eps;

  __device__ explicit NormalizeBackward(const Row<C>& row) : eps(row.parameters[0]) {}

  __device__ auto finish(const typename NormalizeBackward::Stats& stats) const {
    const auto inverse = this->inverse_of_x(stats, eps);
    const C along_x = stats.sums[this->kXY] * inverse.lifted * inverse.value;
    return [=](const Element<C>& e) { return Values<C, 3>{inverse.for_gradient * fma(-along_x, e.x, e.y)}; };
  }
};

// A Term makes a row's value, and its derivative, from the cosine.
struct Similarity {
  template <class C>
  __device__ static Values<C, 2> of(C cosine, const Row<C>&) {
    return {cosine, 1};
  }
};

struct Byol {
  template <class C>
  __device__ static Values<C, 2> of(C cosine, const Row<C>&) {
    return {2 - 2 * cosine, -2};
  }
};

struct CosineEmbedding {  // parameter 1 is the margin
  template <class C>
  __device__ static Values<C, 2> of(C cosine, const Row<C>& row) {
    if (row.sign > 0) return {1 - cosine, -1};
    const C excess = row.sign < 0 ? cosine - row.parameters[1] : row.sign;
    return {maximum(excess, C(0)), hinge_slope(excess)};
  }
};

// The cosine's gradient with respect to x is (y / |y| - cosine x / |x|) / |x|, and y's is its mirror image.
template <class C, class Term>
struct Cosine : Products<C, 3> {
  Row<C> row;

  __device__ explicit Cosine(const Row<C>& row) : row(row) {}

  struct Result {
    C value, cosine, x_inverse, y_inverse, x_weight, y_weight;

    __device__ Values<C, 3> operator()(const Element<C>& e) const {
      return {x_weight * fma(y_inverse, e.y, -cosine * x_inverse * e.x),
              y_weight * fma(x_inverse, e.x, -cosine * y_inverse * e.y)};
    }
  };

  __device__ Result finish(const typename Cosine::Stats& stats) const {
    const auto x = this->inverse_of_x(stats, row.parameters[0]),
               y = this->inverse_of_y(stats, row.parameters[0]);
    const C cosine = clamp(stats.sums[this->kXY] * x.lifted * y.lifted, C(-1), C(1));
    const Values<C, 2> term = Term::of(cosine, row);
    const C weight = row.grad * term[1];
    return {term[0], cosine, x.value, y.value, weight * x.for_gradient, weight * y.for_gradient};
  }
};

}  // namespace cupyops
