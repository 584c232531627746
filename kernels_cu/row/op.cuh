// What a row op sees. It is a struct, built from a Row, with
//   Stats                  what it must know of a whole row; at most five values, and Stats{} for no elements
//   gather(chunk)          the Stats of the elements that one thread holds
//   merge(a, b)            the Stats of two parts together
//   finish(stats)          a function from an Element to up to three outputs; a loss gives it a `value` too
//   padding()              an x that adds nothing to the Stats; y and z are padded with zeros
// Outputs that a launch does not ask for are compiled away.
#pragma once
#include "common/math.cuh"

namespace cupyops {

template <class C>
struct Row {
  i64 number;
  C parameters[2];
  C grad;   // the incoming gradient of the row's value
  C label;  // 1 if positive, NaN if NaN, else -1
};

// One column of up to three inputs.
template <class C>
struct Element {
  C x, y, z;
  i64 column;
};

// For ops whose Stats are K sums. They supply terms(element).
template <class Op, class C, int K>
struct Summing {
  using Stats = Values<C, K>;

  __device__ static C padding() { return 0; }
  __device__ static Stats merge(const Stats& a, const Stats& b) { return a + b; }

  template <class Chunk>
  __device__ static Stats gather(const Chunk& chunk) {
    Stats sums{};
    chunk.each([&](const Element<C>& e) { sums = sums + Op::terms(e); });
    return sums;
  }
};

}  // namespace cupyops
