// The table: the rows of all the inputs of a contrastive loss, one under another, and what is known of each.
//
// A row is stored times a power of two, which is exact, and its `unit` makes a unit row of that. So the
// logit of rows i and j is scale (row i . row j) unit[i] unit[j], and no unit row is ever rounded to 16 bits.
#pragma once
#include "common/math.cuh"

namespace cupyops {

struct Range {
  i64 first, end;

  __device__ bool has(int row) const { return row >= int(first) && row < int(end); }
  __device__ int size() const { return end - first; }
};

// The rows lie on two sides, and a row's positive, its partner, is `distance` away on the other side.
// Rows that are scored have a term of the loss: `count` of the first side, then perhaps their partners.
struct Table {
  i64 rows, pitch, terms;
  i64 interleaved;  // 1 if the sides alternate, else the second starts at `boundary`
  i64 boundary, distance;
  i64 first_scored, count;
  i64 rows_with_ids;  // they come first

  __device__ bool on_second_side(int row) const { return interleaved ? row & 1 : row >= int(boundary); }
  __device__ int partner(int row) const { return row + int(on_second_side(row) ? -distance : distance); }

  __device__ int row_of(int term) const {
    const bool second = term >= int(count);
    return int(first_scored) + ((second ? term - int(count) : term) << int(interleaved)) +
           (second ? int(distance) : 0);
  }

  // Negative if the row is not scored.
  __device__ int term_of(int row) const {
    const bool second = on_second_side(row);
    const int pair = ((second ? partner(row) : row) - int(first_scored)) >> int(interleaved);
    const int term = second ? pair + int(count) : pair;
    return pair >= 0 && pair < int(count) && term < int(terms) ? term : -1;
  }

  // Whether two rows are partners or the same row, given the partner of one. Neither makes a negative.
  __device__ bool paired(int partner, int other) const { return u32(partner ^ other) <= u32(interleaved); }

  __device__ bool share_id(int row, i64 id, int other, i64 other_id) const {
    // So written, the part that depends on `row` alone is done once for the row.
    return (id == other_id) & (other < (row < int(rows_with_ids) ? int(rows_with_ids) : 0));
  }
};

// What one kernel leaves for the next: a few numbers for the whole table, then an array for each field.
template <class C>
struct Facts {
  enum { kScale, kBias, kGain, kGradientFactor, kNumbers };
  enum { kUnit, kInverseNorm, kPull, kWeights };

  C* memory;

  __device__ C& scale() const { return memory[kScale]; }
  __device__ C& bias() const { return memory[kBias]; }
  // The scale for logits to base 2. It is never zero, so that it keeps a masked product infinite.
  __device__ C& gain() const { return memory[kGain]; }
  // What the sums of weighted rows lack to be the gradients by the unit rows.
  __device__ C& gradient_factor() const { return memory[kGradientFactor]; }

  __device__ C& at(const Table& table, int field, int row) const {
    return memory[kNumbers + field * table.rows + row];
  }
};

// The largest power of two that is at most x.
__device__ inline float binade(float x) { return bit_cast<float>(bit_cast<u32>(x) & 0x7f800000u); }
__device__ inline double binade(double x) { return bit_cast<double>(bit_cast<u64>(x) & 0x7ffull << 52); }

template <class C>
constexpr C kLog2E = 1.4426950408889634;
template <class C>
constexpr C kLn2 = 0.6931471805599453;

}  // namespace cupyops
