// Between the passes: from each row's Partial to its term, and from the terms to the loss and to the
// coefficients from which the backward pass makes its dlogits.
#include "common/team.cuh"
#include "pairs/epilogue.cuh"
#include "pairs/operands.cuh"

namespace cupyops {

constexpr int kTermThreads = 256, kTotalThreads = 512, kLoadsInFlight = 4;

struct TermParams {
  Table table;
  Team team;  // within a warp
  i64 splits, width;
  Matrices inputs;
};

// A team merges the splits of a row's Partial, and multiplies the row by its partner, both unrounded.
// `values` may be null.
template <class Epilogue, class X, class C = Compute<X>>
__global__ void __launch_bounds__(kTermThreads, 2)  // left to guess, ptxas aims higher and spills
    make_terms(const __grid_constant__ TermParams params, void* input0, void* input1, void* input2,
               RowStats<C> stats, const typename Epilogue::Partial* partials,
               Term<C, Epilogue::kCoefficients>* terms, C* values) {
  constexpr int N = kPackItems<X>;
  const Table& table = params.table;
  const Team team = params.team;
  const i64 number = i64(blockIdx.x) * team.per_block() + team.number();
  const int term = min(number, table.terms - 1), row = table.row_of(term), partner = table.partner(row);

  auto partial = Epilogue::empty();
  for (int split = team.member(); split < params.splits; split += team.size()) {
    partial = Epilogue::merge(partial, partials[split * table.terms + term]);
  }
  partial = team.reduce(partial, [](const auto& a, const auto& b) { return Epilogue::merge(a, b); });

  Positive<C> positive{};
  if constexpr (!Epilogue::kLabelled) {
    const InputRow own = params.inputs.row(table, row, input0, input1, input2);
    const InputRow other = params.inputs.row(table, partner, input0, input1, input2);
    Values<C, N> parts{};
#pragma unroll 1
    for (i64 column = team.member() * N; column < params.width; column += team.size() * N) {
      const auto x = own.load<X, N>(column, params.width), y = other.load<X, N>(column, params.width);
#pragma unroll
      for (int i = 0; i < N; ++i) parts[i] = fma(x[i], y[i], parts[i]);
    }
#pragma unroll
    for (int i = 1; i < N; ++i) parts[0] += parts[i];
    positive.similarity = team.reduce(parts[0], [](C a, C b) { return a + b; }) *
                          stats.at(table, stats.kInverseNorm, row) *
                          stats.at(table, stats.kInverseNorm, partner);
    positive.logit = fma(positive.similarity, stats.scale(), stats.bias());
  }
  if (number != term || team.member() != 0) return;
  const auto result = Epilogue::term(partial, ForwardRow<C>(table, stats, row), positive);
  terms[term] = result;
  if (values) values[term] = result.value;
}

struct TotalParams {
  Table table;
  Team team;  // the whole block
  i64 mean, least_count, scale_is_temperature;
  i64 dlogits_follow;  // whether the gradient of any rows is wanted
  i64 level_descales;  // see `side_descale` in table.cuh
  Operand grad, dscale, dbias;
};

template <class C>
struct Totals {
  Values<double, 4> sums;  // of the terms' value, counted, dscale and dbias
  C bound;
  Values<C, 2> largest_descales;  // of each side

  __device__ static Totals merge(const Totals& a, const Totals& b) {
    return {a.sums + b.sums,
            fmax(a.bound, b.bound),
            {fmax(a.largest_descales[0], b.largest_descales[0]),
             fmax(a.largest_descales[1], b.largest_descales[1])}};
  }
};

// Calls use(i, items[i]) for this thread's share. A lone block waits for each load unless several are in
// flight.
template <class Item, class Use>
__device__ __forceinline__ void for_own_items(const Item* items, int count, const Use& use) {
  for (int first = threadIdx.x; first < count; first += kLoadsInFlight * kTotalThreads) {
    Item loaded[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) loaded[k] = items[min(first + k * kTotalThreads, count - 1)];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (const int i = first + k * kTotalThreads; i < count) use(i, loaded[k]);
    }
  }
}

// float16 has only 30 binades, and a row's probabilities may all be tiny. So its dlogits are doubled while
// their bound stays within this, which leaves room for the two terms and the two descales of a pair.
constexpr float kHalfDlogitBound = 4096;

// One block sums the terms, and leaves their coefficients times the incoming gradient in the row stats.
// `grad` and each of the three results may be null. T is the table's type.
template <class T, int Coefficients, class C = Compute<T>>
__global__ void __launch_bounds__(kTotalThreads)
    total_terms(const __grid_constant__ TotalParams params, const Term<C, Coefficients>* __restrict__ terms,
                RowStats<C> stats, void* grad, C host_grad, C* value, void* dscale, void* dbias) {
  const Table& table = params.table;
  const auto incoming = [&](int i) { return grad ? params.grad.read<C>(grad, i) : host_grad; };
  const bool level = kSame<T, f16> && params.level_descales;
  C* const descales = &stats.at(table, stats.kDescale, 0);

  Totals<C> totals{};
  for_own_items(terms, table.terms, [&](int i, const auto& term) {
    const C g = incoming(i);
    totals.sums = totals.sums + Values<double, 4>{term.value, term.counted, g * term.dscale, g * term.dbias};
    totals.bound = fmax(totals.bound, fabs(g) * term.bound);
  });
  C &first_largest = totals.largest_descales[0], &second_largest = totals.largest_descales[1];
  for_own_items(descales, level ? table.rows : 0, [&](int row, C descale) {
    first_largest = fmax(first_largest, table.side(row) ? 0 : descale);
    second_largest = fmax(second_largest, table.side(row) ? descale : 0);
  });
  totals = params.team.reduce(totals, Totals<C>::merge);
  if (first_largest == 0) first_largest = 1;
  if (second_largest == 0) second_largest = first_largest;
  const C boost = kSame<T, f16> ? binade(kHalfDlogitBound / fmax(totals.bound, C(0x1p-60))) : 1;

  if (threadIdx.x == 0) {
    const double count = params.mean ? totals.sums[1] : 1, share = 1 / fmax(count, 1.0);
    const double scale = stats.scale(), chain = params.scale_is_temperature ? -scale * scale : 1;
    if (value) *value = totals.sums[0] / fmax(count, double(params.least_count));
    if (dscale) params.dscale.write(dscale, 0, C(totals.sums[2] * share * chain));
    if (dbias) params.dbias.write(dbias, 0, C(totals.sums[3] * share));
    stats.gradient_factor() = scale * share / boost;
    stats.side_descale(0) = first_largest, stats.side_descale(1) = second_largest;
    stats.scale_log2() = stats.scale_log2() * first_largest * second_largest;
  }
  if (!params.dlogits_follow) return;
  for_own_items(descales, level ? table.rows : 0, [&](int row, C descale) {
    descales[row] = descale / (table.side(row) ? second_largest : first_largest);
  });
  for_own_items(terms, table.terms, [&](int i, const auto& term) {
    const int row = table.row_of(i);
    const C g = incoming(i) * boost;
    stats.at(table, stats.kDpositive, row) = g * term.dpositive;
#pragma unroll
    for (int k = 0; k < Coefficients; ++k) {
      stats.at(table, stats.kCoefficients + k, row) = (term.is_shift(k) ? 1 : g) * term.coefficients[k];
    }
  });
}

}  // namespace cupyops
