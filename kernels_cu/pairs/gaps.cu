// A gap for each anchor, added to the limits that `find_limits` (pairs/partners.cu) found without one.
#include "matmul/arrays.cuh"
#include "pairs/table.cuh"

namespace cupyops {

constexpr int kGapThreads = 256;

struct GapParams {
  Table table;
  Vector gaps;
};

template <class C>
__global__ void add_gaps(const __grid_constant__ GapParams params, void* gaps, RowStats<C> stats) {
  const i64 anchor = i64(blockIdx.x) * kGapThreads + threadIdx.x;
  if (anchor >= params.table.anchors) return;
  stats.at(params.table, stats.kLimit, anchor) += params.gaps.read<C>(gaps, anchor);
}

}  // namespace cupyops
