// Other ranks' rows as guests. They arrive a slice at a time, and each slice is seated in a table of its own,
// after this rank's anchors. The passes over that table are the usual ones. In each kernel a warp takes a
// row.
//
// A rank's message has a fixed number of places, each a staged row and then its Tag. The inbox holds the
// messages of all ranks.
#include "common/team.cuh"
#include "pairs/inputs.cuh"

namespace cupyops {

constexpr int kGuestThreads = 256;

template <class C>
struct alignas(16) Tag {
  i64 id;
  C row_scale;
  int number;  // among the slice's rows of all ranks; kNoRow in an empty place
};

template <class T>
struct Message {
  i64 places, pitch;

  template <class Byte>
  __device__ Byte* row(Byte* memory, i64 place) const {
    return memory + place * (pitch * sizeof(T) + sizeof(Tag<Compute<T>>));
  }
  __device__ Tag<Compute<T>>& tag(char* memory, i64 place) const {
    return *reinterpret_cast<Tag<Compute<T>>*>(row(memory, place) + pitch * sizeof(T));
  }
};

__device__ i64 warp_number() { return Team{5}.number_in_grid(); }
__device__ int lane() { return threadIdx.x % kWarp; }

// Pads the row with zeros, or drops those that it has.
template <class T>
__device__ void copy_row(void* target, i64 target_pitch, const void* source, i64 source_pitch) {
  for (i64 column = lane() * kPackItems<T>; column < target_pitch; column += kWarp * kPackItems<T>) {
    const auto pack =
        column < source_pitch ? Pack<T>::load(static_cast<const T*>(source) + column) : Pack<T>{};
    pack.store(static_cast<T*>(target) + column);
  }
}

// As it was staged, before the backward pass leveled it.
template <class C>
__device__ C staged_row_scale(const Table& table, RowStats<C> stats, int row) {
  return stats.at(table, stats.kRowScale, row) * stats->side_scales[table.side(row)];
}

// A slice's dlogits are made for each grad_output divided by this one. That is 1 as a rule, so they are
// rounded just as those of this rank's own rows are.
template <class C>
__device__ C unit_grad(RowStats<C> home_stats) {
  const C grad = home_stats->grad_output;
  return grad != 0 && fabs(grad) <= kLargest<C> ? grad : 1;
}

// The backward pass needs no Term's value, so a seated one has its grad_output there.
struct TermLayout {
  i64 size, value;

  template <class C>
  __device__ void copy(C* target, const C* source, C grad) const {
    for (int i = lane(); i < size; i += kWarp) target[i] = i == value ? grad : source[i];
  }
};

template <class T>
struct PackParams {
  Table home;
  Message<T> message;
  Range rows;
  i64 first_number;
};

// `ids` may be null.
template <class T, class C = Compute<T>>
__global__ void __launch_bounds__(kGuestThreads, 2)
    pack_guests(const __grid_constant__ PackParams<T> params, const T* rows, RowStats<C> stats,
                const i64* ids, char* outbox) {
  const auto& [home, message, sent, first_number] = params;
  const i64 place = warp_number();
  if (place >= message.places) return;
  const i64 row = sent.first + place;
  Tag<C> tag{0, 0, kNoRow};
  if (row < sent.end) {
    copy_row<T>(message.row(outbox, place), message.pitch, rows + row * home.pitch, home.pitch);
    tag = {ids ? ids[row] : 0, staged_row_scale(home, stats, row), int(first_number + place)};
  }
  if (lane() == 0) message.tag(outbox, place) = tag;
}

struct AnchorParams {
  Table home, table;
  i64 has_limits;
  TermLayout term;
  Vector grad;
};

// The anchors are the home table's first rows. `terms` is null in the forward pass. `grad` is null unless
// each term has a grad_output of its own.
template <class T, class C = Compute<T>>
__global__ void __launch_bounds__(kGuestThreads, 2)
    seat_anchors(const __grid_constant__ AnchorParams params, const T* home_rows, RowStats<C> home_stats,
                 const i64* home_ids, const C* home_terms, void* grad, T* rows, RowStats<C> stats, i64* ids,
                 C* terms) {
  const auto& [home, table, has_limits, term, grad_format] = params;
  const i64 row = warp_number();
  if (row >= table.anchors) return;
  copy_row<T>(rows + row * table.pitch, table.pitch, home_rows + row * home.pitch, home.pitch);
  if (terms) {
    const i64 own = home.term_of(row);
    const C g = grad ? grad_format.read<C>(grad, own) : home_stats->grad_output / unit_grad(home_stats);
    term.copy(terms + row * term.size, home_terms + own * term.size, g);
  }
  if (lane() != 0) return;
  stats.at(table, stats.kRowScale, row) = staged_row_scale(home, home_stats, row);
  stats.partner(table, row) = kNoRow;  // the positives are all at home
  if (ids) ids[row] = home_ids[row];
  if (has_limits) {
    const C sides = home_stats->side_scales[0] * home_stats->side_scales[1];
    stats.at(table, stats.kLimit, row) = home_stats.at(home, stats.kLimit, row) * sides;
  }
  if (row != 0) return;
  stats->scale = home_stats->scale;
  stats->bias = home_stats->bias;
  stats->scale_log2 = home_stats->scale * kLog2E<C>;
  stats->side_scales[0] = stats->side_scales[1] = 1;
  stats->boost = kSame<T, f16> ? kMaxBoost : 1;
}

// Where each rank's rows have something in an array of all slices: `stride` apart, from `first` on.
struct OfAllSlices {
  i64 places, stride, first;

  __device__ i64 index(i64 place) const { return place / places * stride + first + place % places; }
};

template <class T>
struct SeatParams {
  Table table;
  Message<T> message;
  i64 ranks;
  Range own;  // the numbers of this rank's rows, which are left out
  TermLayout term;
  OfAllSlices all;
};

// `seats` gets each place's row in the table, or kNoRow. Guests that have terms bring them in `all_terms`.
template <class T, class C = Compute<T>>
__global__ void __launch_bounds__(kGuestThreads, 2)
    seat_guests(const __grid_constant__ SeatParams<T> params, char* inbox, const C* all_terms,
                RowStats<C> home_stats, T* rows, RowStats<C> stats, i64* ids, C* terms, int* seats) {
  const auto& [table, message, ranks, own, term, all] = params;
  const i64 place = warp_number();
  if (place >= ranks * message.places) return;
  const Tag<C>& tag = message.tag(inbox, place);
  const int number = tag.number;
  const bool seated = number != kNoRow && !own.has(number);
  const i64 row = table.anchors + number - (number >= own.end ? own.size() : 0);
  if (lane() == 0) seats[place] = seated ? row : kNoRow;
  if (!seated) return;
  copy_row<T>(rows + row * table.pitch, table.pitch, message.row(inbox, place), message.pitch);
  if (all_terms) {
    const C* const source = all_terms + all.index(place) * term.size;
    term.copy(terms + row * term.size, source, source[term.value] / unit_grad(home_stats));
  }
  if (lane() != 0) return;
  stats.at(table, stats.kRowScale, row) = tag.row_scale;
  stats.partner(table, row) = kNoRow;
  if (ids) ids[row] = tag.id;
}

struct ReturnParams {
  i64 ranks, size;  // of a Partial
  OfAllSlices all;
};

// From the Partials of a table's rows to those that will return to the guests' ranks.
template <class C>
__global__ void __launch_bounds__(kGuestThreads, 2)
    unseat_partials(const __grid_constant__ ReturnParams params, const int* seats, const C* partials,
                    C* returning) {
  const i64 place = warp_number();
  if (place >= params.ranks * params.all.places || seats[place] == kNoRow || lane() >= params.size) return;
  returning[params.all.index(place) * params.size + lane()] = partials[seats[place] * params.size + lane()];
}

constexpr int kMaxGuestSums = 6;

struct CollectParams {
  Table table;
  i64 count, pitch;  // of the result's rows
  i64 sums_have_row_scale, adds;
  i64 sums_in_use;
  struct {
    Range rows;
    i64 splits, start;
  } sums[kMaxGuestSums];  // as in pairs/finish.cu
};

// From a slice's sums to gradients with respect to unit rows, which are the same on every rank. The result
// has the rows in `seats`, or without those the anchors.
template <class C>
__global__ void __launch_bounds__(kGuestThreads, 2)
    collect_sums(const __grid_constant__ CollectParams params, RowStats<C> home_stats, RowStats<C> stats,
                 const C* sums, const int* seats, C* results) {
  constexpr int N = kPackItems<C>;
  const Table& table = params.table;
  const i64 number = warp_number();
  if (number >= params.count) return;
  const int row = seats ? seats[number] : number;
  i64 splits = 0, stride = 0;
  C factor = 0;
  for (int i = 0; i < params.sums_in_use; ++i) {
    const auto& each = params.sums[i];
    if (!each.rows.has(row)) continue;
    sums += (each.start + row - each.rows.first) * table.pitch;
    splits = each.splits;
    stride = each.rows.size() * table.pitch;
    const C scales = params.sums_have_row_scale ? 1 / stats.at(table, stats.kRowScale, row)
                                                : stats->side_scales[1 - table.side(row)];
    factor = scales / stats->boost * home_stats->gradient_factor;
  }
  const C grad = unit_grad(home_stats);
  for (i64 column = lane() * N; column < params.pitch; column += kWarp * N) {
    C* const result = results + number * params.pitch + column;
    Values<C, N> total{};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      total = total + bit_cast<Values<C, N>>(Pack<C>::load(sums + split * stride + column));
    }
    const Pack<C> before = params.adds ? Pack<C>::load(result) : Pack<C>{};
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] = fma(total[i] * factor, grad, before[i]);
    Pack<C>::rounded(total).store(result);
  }
}

struct AddParams {
  Table home;
  Range rows;
  i64 width, pitch, normalize;
  Matrices inputs;
  Matrix gradients[kMaxInputs];
};

// Adds what `of_unit_rows` gives the gradients, which are of type C. One that is not wanted is null.
template <class X, class C = Compute<X>>
__global__ void __launch_bounds__(kGuestThreads, 2)
    add_to_gradients(const __grid_constant__ AddParams params, void* input0, void* input1, void* input2,
                     RowStats<C> stats, const C* of_unit_rows, void* gradient0, void* gradient1,
                     void* gradient2) {
  constexpr int N = kPackItems<C>;
  const i64 row = params.rows.first + warp_number();
  if (row >= params.rows.end) return;
  const auto from = params.inputs.source(params.home, row);
  void* const data = from.pick(gradient0, gradient1, gradient2);
  if (!data) return;
  const MatrixRow input = params.inputs.row(params.home, row, input0, input1, input2);
  const MatrixRow gradient{params.gradients[from.matrix], data, from.row};
  const C* const g = of_unit_rows + warp_number() * params.pitch;
  const C inverse_norm = stats.at(params.home, stats.kInverseNorm, row);
  const C to_u = params.normalize ? inverse_norm : 0;

  C along = 0;
  for (i64 column = lane() * N; params.normalize && column < params.width; column += kWarp * N) {
    const auto x = input.load<X, N>(column, params.width);
    const auto pack = Pack<C>::load(g + column);
#pragma unroll
    for (int i = 0; i < N; ++i) along = fma(pack[i], x[i] * to_u, along);
  }
  along = Team{5}.sum(along);
  const C factor = inverse_norm >= 1 / kNormEps<C> ? 0 : inverse_norm;
  for (i64 column = lane() * N; column < params.width; column += kWarp * N) {
    const auto x = input.load<X, N>(column, params.width);
    const auto pack = Pack<C>::load(g + column);
    auto total = gradient.load<C, N>(column, params.width);
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] = fma(factor, fma(-along, x[i] * to_u, pack[i]), total[i]);
    gradient.matrix.store<C, N>(data, from.row, column, params.width, total);
  }
}

}  // namespace cupyops
