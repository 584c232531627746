// The table: the rows of all the inputs of a contrastive loss, one under another, and what is known of each.
//
// A row is stored times a power of two, and its `descale` makes a unit row of that, or without normalising
// the row as given. So the logit of rows i and j is scale (row i . row j) descale[i] descale[j], and a
// 16-bit row is never rounded again. The table serves the products alone: positives come from the inputs.
#pragma once
#include "common/math.cuh"

namespace cupyops {

struct Range {
  i64 first, end;

  __device__ bool has(int row) const { return row >= int(first) && row < int(end); }
  __device__ int size() const { return end - first; }
};

// The rows lie on two sides, and a row's positive, its partner, is `distance` away on the other side.
// The rows with a term of the loss are `anchors` rows of the first side, then perhaps their partners.
struct Table {
  i64 rows, pitch, terms;
  i64 interleaved;  // 1 if the sides alternate, else the second starts at `boundary`
  i64 boundary, distance;
  i64 first_anchor, anchors;
  i64 rows_with_ids;  // they come first

  __device__ bool on_second_side(int row) const { return interleaved ? row & 1 : row >= int(boundary); }
  // Every logit joins side 0 to side 1, unless all rows are on side 0.
  __device__ int side(int row) const { return !interleaved && row >= int(boundary); }
  __device__ int partner(int row) const { return row + int(on_second_side(row) ? -distance : distance); }

  __device__ int row_of(int term) const {
    const bool second = term >= int(anchors);
    return int(first_anchor) + ((second ? term - int(anchors) : term) << int(interleaved)) +
           (second ? int(distance) : 0);
  }

  // Negative if the row has no term.
  __device__ int term_of(int row) const {
    const bool second = on_second_side(row);
    const int pair = ((second ? partner(row) : row) - int(first_anchor)) >> int(interleaved);
    const int term = second ? pair + int(anchors) : pair;
    return pair >= 0 && pair < int(anchors) && term < int(terms) ? term : -1;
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
struct RowStats {
  enum { kScale, kBias, kScaleLog2, kGradientFactor, kSideDescales, kNumbers = kSideDescales + 2 };
  enum { kDescale, kInverseNorm, kDpositive, kCoefficients };

  C* memory;

  __device__ C& scale() const { return memory[kScale]; }
  __device__ C& bias() const { return memory[kBias]; }
  // The scale for logits to base 2.
  __device__ C& scale_log2() const { return memory[kScaleLog2]; }
  // That times a row's descale. It is never zero, so that it keeps a masked product infinite.
  __device__ C row_scale_log2(C descale) const {
    return copysign(maximum(fabs(scale_log2()) * descale, C(1e-30)), scale_log2());
  }
  // What the sums of dlogits times rows lack to be the gradients with respect to the unit rows.
  __device__ C& gradient_factor() const { return memory[kGradientFactor]; }
  // As a rule 1. Rows that are rounded but not normalised have descales of any size, and dlogits times those
  // would leave float16's range. So for the backward pass each side's largest moves from its rows to here.
  __device__ C& side_descale(int side) const { return memory[kSideDescales + side]; }

  __device__ C& at(const Table& table, int field, int row) const {
    return memory[kNumbers + field * table.rows + row];
  }
};

// The largest power of two that is at most x.
__device__ inline float binade(float x) { return bit_cast<float>(bit_cast<u32>(x) & 0x7f800000u); }
__device__ inline double binade(double x) { return bit_cast<double>(bit_cast<u64>(x) & 0x7ffull << 52); }

template <class C>
constexpr C kNormEps = 1e-8;
template <class C>
constexpr C kLog2E = 1.4426950408889634;
template <class C>
constexpr C kLn2 = 0.6931471805599453;

}  // namespace cupyops
