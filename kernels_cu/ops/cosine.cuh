// Unit rows, cosines, and the losses made of one cosine. Parameter 0 is eps.
#pragma once
#include "row/op.cuh"

namespace cupyops {

// x / max(|x|, eps)
template <class C>
struct Normalize : Summing<Normalize<C>, C, 1> {
  C eps;

  __device__ explicit Normalize(const Row<C>& row) : eps(row.parameters[0]) {}

  __device__ static Values<C, 1> terms(const Element<C>& e) { return {e.x * e.x}; }

  __device__ auto finish(const Values<C, 1>& sums) const {
    const InverseNorm<C> inverse(sums[0], eps);
    return [=](const Element<C>& e) { return Values<C, 3>{e.x * inverse.value}; };
  }
};

// (y - u (u . y)) / |x|, for the unit row u and the incoming gradient y.
template <class C>
struct NormalizeBackward : Summing<NormalizeBackward<C>, C, 2> {
  C eps;

  __device__ explicit NormalizeBackward(const Row<C>& row) : eps(row.parameters[0]) {}

  __device__ static Values<C, 2> terms(const Element<C>& e) { return {e.x * e.x, e.x * e.y}; }

  __device__ auto finish(const Values<C, 2>& sums) const {
    const InverseNorm<C> inverse(sums[0], eps);
    const C along_x = sums[1] * inverse.value * inverse.value;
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
    if (row.label > 0) return {1 - cosine, -1};
    const C excess = row.label < 0 ? cosine - row.parameters[1] : row.label;
    return {maximum(excess, C(0)), hinge_slope(excess)};
  }
};

// The cosine's gradient with respect to x is (y / |y| - cosine x / |x|) / |x|, and y's is its mirror image.
template <class C, class Term>
struct Cosine : Summing<Cosine<C, Term>, C, 3> {
  Row<C> row;

  __device__ explicit Cosine(const Row<C>& row) : row(row) {}

  __device__ static Values<C, 3> terms(const Element<C>& e) { return {e.x * e.x, e.y * e.y, e.x * e.y}; }

  struct Result {
    C value, cosine, x_inverse, y_inverse, x_weight, y_weight;

    __device__ Values<C, 3> operator()(const Element<C>& e) const {
      return {x_weight * fma(y_inverse, e.y, -cosine * x_inverse * e.x),
              y_weight * fma(x_inverse, e.x, -cosine * y_inverse * e.y)};
    }
  };

  __device__ Result finish(const Values<C, 3>& sums) const {
    const InverseNorm<C> x(sums[0], row.parameters[0]), y(sums[1], row.parameters[0]);
    const C cosine = clamp(sums[2] * x.value * y.value, C(-1), C(1));
    const Values<C, 2> term = Term::of(cosine, row);
    const C weight = row.grad * term[1];
    return {term[0], cosine, x.value, y.value, weight * x.for_gradient, weight * y.for_gradient};
  }
};

}  // namespace cupyops
