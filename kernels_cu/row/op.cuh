// What a row op sees. It is a RowOp, built from a Row, with
//   Stats            what it must know of a whole row; Stats{} stands for no elements
//   gather(chunk)    the Stats of the elements that one thread holds
//   merge(a, b)      the Stats of two parts together
//   finish(stats)    a function from an Element to up to three outputs; a loss gives it a `value` too
// Outputs that a launch does not ask for are compiled away.
#pragma once
#include "common/math.cuh"

namespace cupyops {

template <class C>
struct Row {
  i64 number, length;
  C parameters[2];
  i64 integer;  // a parameter too
  C grad;       // the incoming gradient of the row's value
  C sign;       // of the row's label: 1 if positive, NaN if NaN, else -1
  i64 label;
};

// One column of a row. An absent weight is 1, and any other absent input is 0.
template <class C>
struct Element {
  C x, y, z, weight, bias;
  i64 pack;     // the first column of its pack
  int item;     // in that pack
  int place;    // among the elements that the thread holds
  bool inside;  // else it is padding

  // The 64-bit part is the same for a whole pack.
  __device__ bool is_at(i64 column) const { return u32(min(u64(column) - u64(pack), 1ull << 30)) == item; }
};

template <class C>
struct RowOp {
  // An x that adds nothing to the Stats. The other inputs are padded with zeros.
  __device__ static C padding() { return 0; }
  // A row that is not read counts as zeros.
  __device__ static bool reads_row() { return true; }
};

// For ops whose Stats are K sums. They supply terms(element).
template <class Op, class C, int K>
struct Summing : RowOp<C> {
  using Stats = Values<C, K>;

  __device__ static Stats merge(const Stats& a, const Stats& b) { return a + b; }

  template <class Chunk>
  __device__ Stats gather(const Chunk& chunk) const {
    Stats sums{};
    chunk.each([&](const Element<C>& e) { sums = sums + static_cast<const Op*>(this)->terms(e); });
    return sums;
  }
};

}  // namespace cupyops
