// max(0, d(x, y) - d(x, z) + margin), for the anchor x, the positive y and the negative z, with
// d(u, v) = sqrt(|u - v|^2 + eps). Swap takes d(y, z) for d(x, z) where it is smaller.
// Parameter 0 is eps and parameter 1 the margin.
#pragma once
#include "rows/op.cuh"

namespace cupyops {

template <class C, bool Swap>
struct Triplet : Summing<Triplet<C, Swap>, C, 3> {
  Row<C> row;

  __device__ explicit Triplet(const Row<C>& row) : row(row) {}

  __device__ static Values<C, 3> terms(const Element<C>& e) {
    const C xy = e.x - e.y, xz = e.x - e.z, yz = Swap ? e.y - e.z : 0;
    return {xy * xy, xz * xz, yz * yz};
  }

  struct Result {
    C value, pull, push;  // the incoming gradient over the positive's and the negative's distance
    bool swapped;

    __device__ Values<C, 3> operator()(const Element<C>& e) const {
      const C closer = pull * (e.x - e.y), apart = push * ((swapped ? e.y : e.x) - e.z);
      return {swapped ? closer : closer - apart, swapped ? -closer - apart : -closer, apart};
    }
  };

  __device__ Result finish(const Values<C, 3>& squares) const {
    const auto distance = [&](int pair) { return checked_sqrt(squares[pair] + row.parameters[0]); };
    const C positive = distance(0), negative = Swap ? minimum(distance(1), distance(2)) : distance(1);
    const C excess = positive - negative + row.parameters[1], weight = row.grad * hinge_slope(excess);
    // Without eps a distance can be zero, and so is the difference that its weight multiplies.
    const auto over = [&](C length) { return length == 0 ? weight : weight / length; };
    return {maximum(excess, C(0)), over(positive), over(negative), Swap && negative < distance(1)};
  }
};

}  // namespace cupyops
