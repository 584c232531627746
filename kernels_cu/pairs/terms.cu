// Between the passes: from each row's Stats to its term, and from the terms to the loss and to the weights.
#include "common/team.cuh"
#include "pairs/operands.cuh"
#include "pairs/scorers.cuh"

namespace cupyops {

constexpr int kTermThreads = 256, kTotalThreads = 512, kTermsInFlight = 4;

struct TermWalk {
  Table table;
  Team team;  // within a warp
  i64 pieces;
};

// A team merges the pieces of a row's Stats and multiplies the row by its partner. `values` may be null.
template <class Scorer, class T, class C = Compute<T>>
__global__ void __launch_bounds__(kTermThreads)
    make_terms(const __grid_constant__ TermWalk walk, const T* rows, Facts<C> facts,
               const typename Scorer::Stats* partials, Term<C, Scorer::kWeights>* terms, C* values) {
  constexpr int N = kPackItems<T>;
  const Table& table = walk.table;
  const Team team = walk.team;
  const i64 number = i64(blockIdx.x) * team.per_block() + team.number();
  const int term = min(number, table.terms - 1), row = table.row_of(term), partner = table.partner(row);

  auto stats = Scorer::empty();
  for (int piece = team.member(); piece < walk.pieces; piece += team.size()) {
    stats = Scorer::merge(stats, partials[piece * table.terms + term]);
  }
  stats = team.reduce(stats, [](const auto& a, const auto& b) { return Scorer::merge(a, b); });

  Positive<C> positive{};
  if constexpr (!Scorer::kLabelled) {
    Values<C, N> parts{};
    for (i64 column = team.member() * N; column < table.pitch; column += team.size() * N) {
      const auto x = Pack<T>::load(rows + row * table.pitch + column);
      const auto y = Pack<T>::load(rows + partner * table.pitch + column);
#pragma unroll
      for (int i = 0; i < N; ++i) parts[i] = fma(x[i], y[i], parts[i]);
    }
#pragma unroll
    for (int i = 1; i < N; ++i) parts[0] += parts[i];
    positive.similarity = team.reduce(parts[0], [](C a, C b) { return a + b; }) *
                          facts.at(table, facts.kUnit, row) * facts.at(table, facts.kUnit, partner);
    positive.logit = fma(positive.similarity, facts.scale(), facts.bias());
  }
  if (number != term || team.member() != 0) return;
  const auto result = Scorer::term(stats, ScoredRow<C>(table, facts, row), positive);
  terms[term] = result;
  if (values) values[term] = result.value;
}

struct TotalWalk {
  Table table;
  Team team;  // the whole block
  i64 mean, least_count, scale_is_temperature;
  i64 weigh;  // whether the gradient of any rows is to follow
  Operand grad, by_scale, by_bias;
};

// float16 has only 30 binades, and a row's probabilities may all be tiny. So its weights are doubled while
// their bound stays within this, which leaves room for the two weights and the two units of a pair.
constexpr float kHalfWeightBound = 4096;

// One block sums the terms, and leaves their weights times the incoming gradient among the facts.
// `grad` and each of the three results may be null.
template <class T, int Weights, class C = Compute<T>>
__global__ void __launch_bounds__(kTotalThreads)
    total_terms(const __grid_constant__ TotalWalk walk, const Term<C, Weights>* __restrict__ terms,
                Facts<C> facts, void* grad, C host_grad, C* value, void* by_scale, void* by_bias) {
  const Table& table = walk.table;
  // Calls use(i, term, its incoming gradient). A lone block waits for each load unless several are in flight.
  const auto for_own_terms = [&](auto use) {
    for (int first = threadIdx.x; first < table.terms; first += kTermsInFlight * kTotalThreads) {
      Term<C, Weights> loaded[kTermsInFlight];
#pragma unroll
      for (int k = 0; k < kTermsInFlight; ++k)
        loaded[k] = terms[min(first + k * kTotalThreads, int(table.terms) - 1)];
#pragma unroll
      for (int k = 0; k < kTermsInFlight; ++k) {
        const int i = first + k * kTotalThreads;
        if (i < table.terms) use(i, loaded[k], grad ? walk.grad.read<C>(grad, i) : host_grad);
      }
    }
  };

  struct Totals {
    Values<double, 4> sums;
    C bound;
  } totals{};
  for_own_terms([&](int, const auto& term, C g) {
    totals = {totals.sums + Values<double, 4>{term.value, term.counted, g * term.by_scale, g * term.by_bias},
              fmax(totals.bound, fabs(g) * term.bound)};
  });
  totals = walk.team.reduce(totals, [](const Totals& a, const Totals& b) {
    return Totals{a.sums + b.sums, fmax(a.bound, b.bound)};
  });
  const C boost = kSame<T, f16> ? binade(kHalfWeightBound / fmax(totals.bound, C(0x1p-60))) : 1;

  if (threadIdx.x == 0) {
    const double count = walk.mean ? totals.sums[1] : 1, share = 1 / fmax(count, 1.0), scale = facts.scale();
    if (value) *value = totals.sums[0] / fmax(count, double(walk.least_count));
    const double chain = walk.scale_is_temperature ? -scale * scale : 1;
    if (by_scale) walk.by_scale.write(by_scale, 0, C(totals.sums[2] * share * chain));
    if (by_bias) walk.by_bias.write(by_bias, 0, C(totals.sums[3] * share));
    facts.gradient_factor() = scale * share / boost;
  }
  if (!walk.weigh) return;
  for_own_terms([&](int i, const auto& term, C incoming) {
    const int row = table.row_of(i);
    const C g = incoming * boost;
    facts.at(table, facts.kPull, row) = g * term.pull;
#pragma unroll
    for (int k = 0; k < Weights; ++k) {
      facts.at(table, facts.kWeights + k, row) = term.is_shift(k) ? term.weights[k] : g * term.weights[k];
    }
  });
}

}  // namespace cupyops
