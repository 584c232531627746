// From the sums of weighted rows to the gradients of the inputs. A team takes a row with the unit row u:
//   g = sums / unit - pull v, for the partner's unit row v, and the gradient is (g - u (u . g)) / norm.
#include "common/team.cuh"
#include "pairs/operands.cuh"
#include "pairs/table.cuh"

namespace cupyops {

constexpr int kFinishThreads = 256, kMaxSweeps = 4;
constexpr int kPiecesInFlight = 4;  // a few queries against a long queue leave over a hundred

// The rows of `sums` from `start` on hold the sums of some rows of the table, once for each piece.
struct Summed {
  Range rows;
  i64 pieces, start;
};

struct FinishWalk {
  Table table;
  Team team;
  i64 width, normalize;
  Matrices gradients;  // one that is not wanted has no rows
  Summed sweeps[kMaxSweeps];
};

template <class T, class C = Compute<T>>
__global__ void __launch_bounds__(kFinishThreads, 3)  // left to guess, ptxas aims higher and spills
    finish_gradients(const __grid_constant__ FinishWalk walk, const T* rows, Facts<C> facts, const C* sums,
                     void* gradient0, void* gradient1, void* gradient2) {
  constexpr int N = kPackItems<C>;
  const Table& table = walk.table;
  const Team team = walk.team;
  const auto place = walk.gradients.place(i64(blockIdx.x) * team.per_block() + team.number());
  const Matrix gradient = walk.gradients.at[place.matrix];
  const int row = place.inside ? gradient.first_in_table + (place.row << int(table.interleaved)) : 0;
  const int partner = table.partner(row);
  const bool scored = table.term_of(row) >= 0, partner_scored = table.term_of(partner) >= 0;
  const C pull = (scored ? facts.at(table, facts.kPull, row) : 0) +
                 (partner_scored ? facts.at(table, facts.kPull, partner) : 0);
  const C unit = facts.at(table, facts.kUnit, row), per_unit = 1 / unit;

  Values<C, N> g, u;
  const auto load = [&](i64 column) {
    g = {};
#pragma unroll 1
    for (const Summed& sweep : walk.sweeps) {
      if (!sweep.rows.has(row)) continue;
      const C* part = sums + (sweep.start + row - sweep.rows.first) * table.pitch + column;
      const i64 piece_stride = sweep.rows.size() * table.pitch;
#pragma unroll 1
      for (int left = sweep.pieces; left > 0; left -= kPiecesInFlight) {
        Pack<C> packs[kPiecesInFlight] = {};
#pragma unroll
        for (int k = 0; k < kPiecesInFlight; ++k, part += piece_stride) {
          if (k < left) packs[k] = Pack<C>::load(part);
        }
#pragma unroll
        for (const Pack<C>& pack : packs) g = g + bit_cast<Values<C, N>>(pack);
      }
    }
    const auto x = Pack<T, N>::load(rows + row * table.pitch + column);
#pragma unroll
    for (int i = 0; i < N; ++i) u[i] = x[i] * unit, g[i] *= per_unit;
    if (!scored && !partner_scored) return;
    const auto y = Pack<T, N>::load(rows + partner * table.pitch + column);
    const C partner_unit = facts.at(table, facts.kUnit, partner);
    // The projection removes u anyway, and v - u keeps its digits when the two are nearly parallel.
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] = fma(-pull, fma(y[i], partner_unit, walk.normalize ? -u[i] : 0), g[i]);
  };

  const i64 first = team.member() * N, step = team.size() * N, end = place.inside ? walk.width : 0;
  C along = 0;
  i64 column = first;
#pragma unroll 1
  for (; column < end; column += step) {
    load(column);
#pragma unroll
    for (int i = 0; i < N; ++i) along = fma(g[i], u[i], along);
  }
  along = team.reduce(walk.normalize ? along : 0, [](C a, C b) { return a + b; });
  const C factor = facts.gradient_factor() * facts.at(table, facts.kInverseNorm, row);

  // Backwards, since the last pack is still in registers.
#pragma unroll 1
  for (bool held = true; (column -= step) >= first; held = false) {
    if (!held) load(column);
#pragma unroll
    for (int i = 0; i < N; ++i) g[i] = factor * fma(-along, u[i], g[i]);
    gradient.store<T>(place.pick(gradient0, gradient1, gradient2), place.row, column, walk.width, g);
  }
}

}  // namespace cupyops
