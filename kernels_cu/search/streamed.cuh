// The sweep of a corpus that nothing has staged (matmul/mainloop_stream.cuh). It makes each row's RowScale
// from the norm that the mainloop takes, and reads the caller's own ids.
#pragma once
#include "search/stage.cuh"

namespace cupyops {

struct StreamedSweep {
  Sweep sweep;
  Vector ids, mask;
  i64 metric;
  i64 negated;  // so that the least similar rows score highest
};

// `Plain` is Select or Filtered, and `more` are its arguments after the corpus's ids.
template <class Layout, template <class, class, bool> class Plain, class Selector, bool Shifted>
struct SelectStreamed : Plain<Layout, Selector, Shifted> {
  using Base = Plain<Layout, Selector, Shifted>;
  using typename Base::C, typename Base::ColumnData;
  using Params = StreamedSweep;

  const Params& params;
  const void* given_ids;
  const bool* mask;  // may be null

  template <class... More>
  __device__ SelectStreamed(const Params& params, const RowScale<C>* query_scales, const i64* query_ids,
                            const void* given_ids, const bool* mask, More... more)
      : Base(params.sweep, query_scales, query_ids, nullptr, nullptr, more...),
        params(params),
        given_ids(given_ids),
        mask(mask) {}

  __device__ void describe(ColumnData& data, int i, Slice slice, C squares) const {
    const bool inside = slice.first + i < slice.end;
    if constexpr (Selector::kIds) data.ids[i] = inside ? params.ids.read_id(given_ids, slice.first + i) : 0;
    const RowScale<C> scale = Scaling<C, C>(squares, params.metric).scale;
    const bool kept = inside && (!mask || mask[(slice.first + i) * params.mask.stride]);
    const C sign = !kept ? not_a_number<C>() : params.negated ? -1 : 1;
    data.scales[i] = {sign * scale.factor, sign * scale.shift};
  }
};

}  // namespace cupyops
