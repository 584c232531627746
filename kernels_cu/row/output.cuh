// Where a row's results go: straight to memory, or into sums across rows, such as a weight's gradient.
//
// The rows that add up to one row of an output are a group. A team visits several rows of one group and
// keeps a running sum for each of its columns. The teams of a block that share a group, a crew, then add
// theirs as a tree. If a group has several crews, each writes a partial sum for the Reduce engine. The plan
// alone fixes the order of all these additions.
#pragma once
#include "common/indexing.cuh"
#include "common/team.cuh"
#include "row/chunk.cuh"

namespace cupyops {

// The type of an output that is summed across rows. If it is Folded, its columns are summed too.
template <class T, bool Folded>
struct Summed {
  T value;
};

template <class Out>
constexpr bool kSummed = false;
template <class T, bool Folded>
constexpr bool kSummed<Summed<T, Folded>> = true;

struct SumParams {
  Extent groups;
  i64 rows_per_group;
  i64 crew_bits;
  i64 crews;          // of each group
  i64 steps;          // rows that a team visits
  i64 part_stride;    // between partial sums
  i64 shared_offset;  // of the running sums, after Team's memory
};

// A team's share of the rows.
struct Share {
  i64 group, crew;
  int rank;  // in the crew

  __device__ Share(const SumParams& params, i64 team) : rank(team & ((1 << int(params.crew_bits)) - 1)) {
    crew = params.groups.quotient(team >> int(params.crew_bits));
    group = (team >> int(params.crew_bits)) - crew * params.groups.size;
  }

  // The number of the row that it visits at this step, or -1.
  __device__ i64 row(const SumParams& params, int step) const {
    const i64 in_group = ((step * params.crews + crew) << int(params.crew_bits)) + rank;
    return crew < params.crews && in_group < params.rows_per_group ? group * params.rows_per_group + in_group
                                                                   : -1;
  }
};

template <class Out, class C, int N, int U, bool Ragged>
struct Output {
  __device__ explicit Output(u8*&) {}

  __device__ void put(Out* row, i64 step, const Columns<N>& columns, int u, const Values<C, N>& values) {
    Line<Out, N, Ragged>{row, step}.store(columns, u, values);
  }

  __device__ void finish(const SumParams&, Team, const Share&, i64, Out*, i64, const Columns<N>&) {}
};

// The running sums are in shared memory: beside the row, two for each of a thread's 32 columns would spill.
template <class T, bool Folded, class C, int N, int U, bool Ragged>
struct Output<Summed<T, Folded>, C, N, U, Ragged> {
  using Out = Summed<T, Folded>;
  static constexpr int kItems = Folded ? 1 : N < kPackItems<C> ? N : kPackItems<C>;
  static constexpr int kCellsPerPack = N / kItems, kCells = Folded ? 1 : U * kCellsPerPack;
  using Sums = Values<C, kItems>;
  using Cell = typename Pack<C, kItems>::Access;

  Cell* cells;  // adjacent threads have adjacent cells, so there are no bank conflicts

  // Takes its memory from `shared` onwards, and moves that on.
  __device__ explicit Output(u8*& shared) : cells(reinterpret_cast<Cell*>(shared) + threadIdx.x) {
    shared += kCells * sizeof(Cell) * blockDim.x;
#pragma unroll
    for (int k = 0; k < kCells; ++k) cells[k * blockDim.x] = Cell{};
  }

  __device__ Sums get(int k, int threads_on = 0) const {
    const Cell cell = cells[k * blockDim.x + threads_on];
    return bit_cast<Sums>(cell);
  }
  __device__ void add(int k, const Sums& sums) { cells[k * blockDim.x] = bit_cast<Cell>(get(k) + sums); }

  __device__ void put(Out*, i64, const Columns<N>& columns, int u, const Values<C, N>& values) {
    if constexpr (Folded) {
      C sum = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) sum += !Ragged || columns.span(u).has(i) ? values[i] : 0;
      add(0, {sum});
    } else {
      const auto parts = bit_cast<Values<Sums, kCellsPerPack>>(values);
#pragma unroll
      for (int k = 0; k < kCellsPerPack; ++k) add(u * kCellsPerPack + k, parts[k]);
    }
  }

  // Adds up the crew's sums and writes them. The whole block calls it.
  __device__ void finish(const SumParams& params, Team team, const Share& share, i64 split, Out* row,
                         i64 step, const Columns<N>& columns) {
    for (int distance = 1 << int(params.crew_bits) >> 1; distance > 0; distance /= 2) {
      __syncthreads();
      if (share.rank >= distance) continue;
      const int threads_on = distance < team.spacing() ? distance : distance * team.size();
#pragma unroll
      for (int k = 0; k < kCells; ++k) add(k, get(k, threads_on));
    }
    const bool writes = share.rank == 0 && share.crew < params.crews;
    T* part = &row->value + ((Folded ? split * params.crews : 0) + share.crew) * params.part_stride;
    if constexpr (Folded) {
      __syncthreads();  // Team's memory may have been in use
      const C sum = team.sum(get(0)[0]);
      if (writes && team.member() == 0) *part = T(sum);
    } else {
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (!writes || !columns.any(u)) continue;
        Values<Sums, kCellsPerPack> parts;
#pragma unroll
        for (int k = 0; k < kCellsPerPack; ++k) parts[k] = get(u * kCellsPerPack + k);
        Line<T, N, true>{part, step}.store(columns, u, bit_cast<Values<C, N>>(parts));
      }
    }
  }
};

}  // namespace cupyops
