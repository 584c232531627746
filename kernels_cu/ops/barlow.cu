// Barlow Twins: L = Σ (1 - c)² + λ (‖C‖² - Σ c²), where C = AᵀB / n has the diagonal c, and A and B are the
// two views with standardised columns. cuBLAS makes the products; these kernels do the rest.
//
// All that concerns c comes from the stored inputs in W, which is float for 16-bit inputs and double for
// the others, since 1 - c and B - c A cancel once training works. Only the λ term sees A and B rounded.
//
// Adjacent threads hold adjacent packs of columns, a team of spaced threads runs down the rows, and
// blockIdx.y picks a split of the rows.
#include "common/math.cuh"
#include "common/pack.cuh"
#include "common/team.cuh"

namespace cupyops {

constexpr int kBarlowThreads = 256;

struct ColumnParams {
  Team team;
  i64 rows, width;
  i64 rows_per_split;
  i64 row_strides[2];  // of z1 and z2
  i64 view;            // whose gradient is made
};

// This thread's N columns and its share of the rows.
template <int N>
struct Strip {
  i64 column, begin, end, step;
  Span<N> span;

  __device__ explicit Strip(const ColumnParams& params) {
    column = (i64(blockIdx.x) * params.team.per_block() + params.team.number()) * N;
    span = Span<N>::of(column, params.width);
    begin = blockIdx.y * params.rows_per_split + params.team.member();
    end = span.any() ? min((blockIdx.y + 1) * params.rows_per_split, params.rows) : 0;
    step = params.team.size();
  }

  template <class T>
  __device__ Pack<T, N> load(const T* row) const {
    return Pack<T, N>::load(row + column, span);
  }

  // Stores value(0) ... value(N - 1).
  template <class T, class Value>
  __device__ void store(T* row, Value value) const {
    Values<Compute<T>, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value(i);
    Pack<T, N>::rounded(values).store(row + column, span);
  }

  // Calls use(row, fetch(row)) for each row, with U fetches in flight.
  template <int U, class Fetch, class Use>
  __device__ void each_row(Fetch fetch, Use use) const {
    for (i64 row = begin; row < end; row += U * step) {
      decltype(fetch(row)) fetched[U];
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (row + u * step < end) fetched[u] = fetch(row + u * step);
      }
#pragma unroll
      for (int u = 0; u < U; ++u) {
        if (row + u * step < end) use(row + u * step, fetched[u]);
      }
    }
  }
};

// A view's strip, measured from a typical value so that sums of squares survive a large mean. That is the
// median of the first, the middle and the last row, which one outlier cannot move.
template <class T, class W, int N>
struct View {
  const T* data;
  i64 stride;
  Pack<T, N> origin;

  __device__ View(const Strip<N>& strip, const ColumnParams& params, const T* z, int view)
      : data(z), stride(params.row_strides[view]) {
    const i64 rows = params.rows;
    const auto a = strip.load(row(0)), b = strip.load(row(rows / 2)), c = strip.load(row(rows - 1));
    Values<Compute<T>, N> medians;
#pragma unroll
    for (int i = 0; i < N; ++i) medians[i] = clamp(c[i], minimum(a[i], b[i]), maximum(a[i], b[i]));
    origin = Pack<T, N>::rounded(medians);
  }
  __device__ const T* row(i64 r) const { return data + r * stride; }
  __device__ W shifted(const Pack<T, N>& pack, int i) const { return W(pack[i]) - W(origin[i]); }
};

template <class First, class Second>
struct Both {
  First first;
  Second second;
};
template <class First, class Second>
Both(First, Second) -> Both<First, Second>;

// The rows of the array of statistics. A field that has a row for each view has them side by side.
// The last three are summed over the columns into `totals`.
enum Field { kMean = 0, kInverseDeviation = 2, kCorrelation = 4, kVariance = 5, kDiagonalLoss = 7, kFields };

// Writes this split's sums of x, y, x², y² and x y, for the shifted views x and y.
template <class T, class W, int N>
__global__ void __launch_bounds__(kBarlowThreads)
    column_moments(const __grid_constant__ ColumnParams params, const T* z1, const T* z2, W* moments) {
  const Strip<N> strip(params);
  const View<T, W, N> x(strip, params, z1, 0), y(strip, params, z2, 1);
  Values<Values<W, 5>, N> sums = {};
  strip.template each_row<4>([&](i64 r) { return Both{strip.load(x.row(r)), strip.load(y.row(r))}; },
                             [&](i64, const auto& packs) {
#pragma unroll
                               for (int i = 0; i < N; ++i) {
                                 const W a = x.shifted(packs.first, i), b = y.shifted(packs.second, i);
                                 sums[i] = sums[i] + Values<W, 5>{a, b, a * a, b * b, a * b};
                               }
                             });
  sums = params.team.reduce(sums, [](auto a, const auto& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = a[i] + b[i];
    return a;
  });
  if (params.team.member() != 0) return;
#pragma unroll
  for (int k = 0; k < 5; ++k) {
    strip.store(moments + (blockIdx.y * 5 + k) * params.width, [&](int i) { return sums[i][k]; });
  }
}

// Every Field, from the moments. A thread takes a column. `surplus` is the weight with which the λ term
// will count c², which is taken off here.
template <class W>
__global__ void __launch_bounds__(kBarlowThreads)
    column_statistics(const __grid_constant__ ColumnParams params, const W* moments, W eps, W surplus,
                      W* statistics) {
  const i64 rows = params.rows, width = params.width, column = i64(blockIdx.x) * kBarlowThreads + threadIdx.x;
  if (column >= width) return;
  const auto average = [&](int k) { return moments[k * width + column] / W(rows); };
  const auto field = [&](int k) -> W& { return statistics[k * width + column]; };
  W correlation = average(4) - average(0) * average(1);
#pragma unroll
  for (int view = 0; view < 2; ++view) {
    const W mean = average(view), variance = maximum(average(2 + view) - mean * mean, W(0));
    const W inverse = 1 / checked_sqrt(variance + eps);
    field(kMean + view) = mean;
    field(kInverseDeviation + view) = inverse;
    field(kVariance + view) = variance * inverse * inverse;
    correlation *= inverse;
  }
  field(kCorrelation) = correlation;
  field(kDiagonalLoss) = (1 - correlation) * (1 - correlation) - surplus * correlation * correlation;
}

// A view's statistics for the strip.
template <class W, int N>
struct Standard {
  Pack<W, N> mean, inverse;

  __device__ Standard(const Strip<N>& strip, const W* statistics, i64 width, int view)
      : mean(strip.load(statistics + (kMean + view) * width)),
        inverse(strip.load(statistics + (kInverseDeviation + view) * width)) {}
  __device__ W operator()(W shifted, int i) const { return (shifted - mean[i]) * inverse[i]; }
};

// A and B, one after the other in `standardised`. blockIdx.z picks the view.
template <class T, class W, int N, class Work>
__global__ void __launch_bounds__(kBarlowThreads)
    standardise(const __grid_constant__ ColumnParams params, const T* z1, const T* z2, const W* statistics,
                Work* standardised) {
  const Strip<N> strip(params);
  const int view = blockIdx.z;
  const View<T, W, N> x(strip, params, view ? z2 : z1, view);
  const Standard<W, N> standard(strip, statistics, params.width, view);
  strip.template each_row<4>([&](i64 r) { return strip.load(x.row(r)); },
                             [&](i64 r, const Pack<T, N>& pack) {
                               strip.store(standardised + (view * params.rows + r) * params.width,
                                           [&](int i) { return standard(x.shifted(pack, i), i); });
                             });
}

// Each block's share of the loss, from the square `products`, and the `weights` that the gradients need.
//
// Without Gram the product is AᵀB, and the weights are its off-diagonal part. With it they are AAᵀ and
// BBᵀ, whose inner product is ‖AᵀB‖². Their weights lack the multiple of I - 11ᵀ/n that carries their
// trace: it is large, and its gradient all but cancels, so `gradient` adds that in closed form.
template <class C, class W, int N, class Work, bool Gram>
__global__ void __launch_bounds__(kBarlowThreads)
    redundancy(const __grid_constant__ ColumnParams params, const C* products, const W* totals, W loss_scale,
               W weight_scale, Work* weights, W* shares) {
  constexpr int kMatrices = Gram ? 2 : 1;
  const Strip<N> strip(params);
  const i64 side = params.width;
  const auto offset = [&](int matrix, i64 r) { return (matrix * side + r) * side; };
  const W traces[] = {totals[0] / W(side - 1), totals[1] / W(side - 1)};  // divided by n (n - 1)

  W sum = 0;
  const auto fetch = [&](i64 r) {
    Values<Pack<C, N>, kMatrices> packs;
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) packs[m] = strip.load(products + offset(m, r));
    return packs;
  };
  strip.template each_row<4>(fetch, [&](i64 r, const auto& packs) {
    const auto entry = [&](int m, int i) { return Gram || strip.column + i != r ? W(packs[m][i]) : W(0); };
#pragma unroll
    for (int i = 0; i < N; ++i) sum += entry(0, i) * entry(kMatrices - 1, i);
    if (!weights) return;
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      strip.store(weights + offset(m, r), [&](int i) {
        const W centring = strip.column + i == r ? W(side - 1) : W(-1);
        return weight_scale * (Gram ? entry(m, i) - traces[m] * centring : entry(m, i));
      });
    }
  });

  sum = Team{8, 0}.reduce(sum, [](W a, W b) { return a + b; });
  static_assert(kBarlowThreads == 1 << 8);
  const i64 block = i64(blockIdx.y) * gridDim.x + blockIdx.x;
  if (threadIdx.x == 0)
    shares[block] = loss_scale * sum + (block == 0 ? totals[kDiagonalLoss - kVariance] : 0);
}

// This split's column sums of P ∘ A, where A is the view's and P its product with the weights.
template <class T, class W, int N>
__global__ void __launch_bounds__(kBarlowThreads)
    column_projections(const __grid_constant__ ColumnParams params, const T* own, const W* statistics,
                       const Compute<T>* product, W* projections) {
  const Strip<N> strip(params);
  const int view = params.view;
  const View<T, W, N> x(strip, params, own, view);
  const Standard<W, N> standard(strip, statistics, params.width, view);
  Values<W, N> sums = {};
  strip.template each_row<4>(
      [&](i64 r) { return Both{strip.load(x.row(r)), strip.load(product + r * params.width)}; },
      [&](i64, const auto& packs) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[i] += standard(x.shifted(packs.first, i), i) * packs.second[i];
        }
      });
  sums = params.team.reduce(sums, [](const auto& a, const auto& b) { return a + b; });
  if (params.team.member() == 0)
    strip.store(projections + blockIdx.y * params.width, [&](int i) { return sums[i]; });
}

// With A the view's own, B the other's and σ its deviation, the gradient through the standardisation is
//   2 grad / (n σ) · [(c - 1 - surplus c) (B - c A) + product_scale (P - A mean(P ∘ A)) + trace (eps / σ²)
//   A],
// where `trace` stands for what `redundancy` left out of the weights. It is linear in x, y and P.
template <class T, class W, int N, class Out>
__global__ void __launch_bounds__(kBarlowThreads)
    gradient(const __grid_constant__ ColumnParams params, const T* own, const T* other, const W* statistics,
             const W* totals, const Compute<T>* product, const W* projections, W eps, W surplus,
             W product_scale, W host_grad, const Compute<T>* device_grad, Out* out) {
  const Strip<N> strip(params);
  const int view = params.view;
  const View<T, W, N> x(strip, params, own, view), y(strip, params, other, 1 - view);
  const Standard<W, N> a(strip, statistics, params.width, view), b(strip, statistics, params.width, 1 - view);
  const auto correlation = strip.load(statistics + kCorrelation * params.width),
             projection = strip.load(projections);
  const W n = params.rows, grad = device_grad ? W(*device_grad) : host_grad;
  const W trace = surplus * totals[1 - view] / (n - 1);

  Values<W, N> of_x, of_y, of_product, constant;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const W c = correlation[i], inverse = a.inverse[i], scale = 2 * grad / n;
    const W of_b = c - 1 - surplus * c;
    const W of_a = trace * eps * inverse * inverse - of_b * c - product_scale * projection[i] / n;
    of_x[i] = scale * of_a * inverse;
    of_y[i] = scale * of_b * b.inverse[i];
    of_product[i] = scale * product_scale;
    constant[i] = -(of_x[i] * a.mean[i] + of_y[i] * b.mean[i]);
  }

  const auto fetch = [&](i64 r) {
    return Both{Both{strip.load(x.row(r)), strip.load(y.row(r))}, strip.load(product + r * params.width)};
  };
  strip.template each_row<2>(fetch, [&](i64 r, const auto& packs) {
    strip.store(out + r * params.width, [&](int i) {
      const W views = of_x[i] * x.shifted(packs.first.first, i) + of_y[i] * y.shifted(packs.first.second, i);
      return a.inverse[i] * (views + constant[i] + of_product[i] * packs.second[i]);
    });
  });
}

}  // namespace cupyops
