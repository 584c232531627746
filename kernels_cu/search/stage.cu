// Prepares a window of rows for the sweeps: each row's RowScale and id, and a copy of it only where the
// products cannot read it as it lies. A team takes a row.
#include "search/stage.cuh"

namespace cupyops {

template <class X>
struct WindowParams {
  RowTeam<X> rows;
  Matrix input;
  Operand ids;
  i64 padded_rows, metric;
  i64 negated;  // so that the least similar rows score highest
};

// `copy` and `ids` may be null. With `Fingerprints` the ids are those, and none are given.
template <class X, class T, bool Fingerprints, class C = Compute<X>>
__global__ void __launch_bounds__(kTeamThreads, 4)  // left to guess, ptxas aims higher and spills
    stage_window(const __grid_constant__ WindowParams<X> params, void* input, const void* given_ids, T* copy,
                 RowScale<C>* scales, i64* ids) {
  const RowTeam<X>& rows = params.rows;
  const i64 number = rows.number();
  const bool inside = number < params.input.rows;
  const SourceRow row{params.input, input, min(number, params.input.rows - 1)};
  const Scaling<X, T> scaling(rows.squares(row), params.metric);

  if (copy && inside) {
    rows.for_packs(
        [&](i64 column, auto items) {
#pragma unroll
          for (int i = 0; i < rows.N; ++i) items[i] *= scaling.power;
          Pack<T, RowTeam<X>::N>::rounded(items).store(copy + number * rows.pitch + column);
        },
        row);
  }
  i64 id = 0;
  if constexpr (Fingerprints) id = fingerprint(rows, row);
  if (!rows.leads() || number >= params.padded_rows) return;
  const C sign = !inside ? not_a_number<C>() : params.negated ? -1 : 1;
  scales[number] = {sign * scaling.scale.factor, sign * scaling.scale.shift};
  if (ids) ids[number] = Fingerprints ? id : params.ids.read_id(given_ids, row.row);
}

}  // namespace cupyops
