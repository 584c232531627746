// The consumer (matmul/consumer.cuh) of MaxSim: max_t row . docs[b, t], and its t.
//
// Each document is a segment, so a thread keeps one running maximum for each of its rows. After a document's
// last slice the four threads that share a row merge theirs, and each of them stores a different row.
#pragma once
#include "matmul/consumer.cuh"
#include "maxsim/winners.cuh"

namespace cupyops {

// A Pairing says which rows meet which documents. Here all do, and the results are (documents, rows).
struct AllPairs {
  i64 result_stride;  // between two documents' results

  __device__ int first_doc(int) const { return 0; }
  __device__ bool meets(int, int) const { return true; }
  __device__ i64 place(int row, int doc) const { return doc * result_stride + row; }
};

// With `Scaled`, the tokens were staged with row scales. Without `Winners`, only the maxima are wanted.
template <class Layout, bool Scaled, bool Winners, class Pairing = AllPairs>
struct Maxima : Consumer<Layout> {
  using Base = Consumer<Layout>;
  using Base::layout, Base::N, Base::R, typename Base::C, typename Base::Scores;
  static constexpr bool kSegmented = true;
  static constexpr int kMaskWords = Layout::kColumns / kWarp;
  static_assert(Layout::kLanes == 4 && R <= Layout::kLanes);

  struct Params {
    i64 rows, docs, tokens;
    i64 docs_per_split;
    Pairing pairing;
  };

  struct alignas(8) ColumnData {
    float scales[Scaled ? Layout::kColumns : 2];
  };

  const Params& params;
  const float *row_scales, *doc_scales;
  const bool *row_mask, *doc_mask;  // either may be null
  C* maxima;                        // may be null
  i32* winners;

  int doc, token;  // of the next slice
  // Whether the next slice's tokens count. Each lane loads its flags a slice ahead, and a ballot shares them.
  Values<u32, kMaskWords> flags;
  Best<C> best[R];
  bool row_counts;  // for the row that this thread stores
  C row_scale;

  __device__ Maxima(const Params& params, const float* row_scales, const bool* row_mask,
                    const float* doc_scales, const bool* doc_mask, C* maxima, i32* winners)
      : params(params),
        row_scales(row_scales),
        doc_scales(doc_scales),
        row_mask(row_mask),
        doc_mask(doc_mask),
        maxima(maxima),
        winners(winners) {}

  __device__ int stored() const { return threadIdx.x % Layout::kLanes; }

  // The first document of this block's split.
  __device__ int first_doc() const {
    return params.pairing.first_doc(blockIdx.x * Layout::kBlockRows) + blockIdx.y * params.docs_per_split;
  }

  __device__ void start() {
    const int row = min(layout.row(stored()), int(params.rows) - 1);
    row_counts = !row_mask || row_mask[row];
    row_scale = Scaled ? row_scales[row] : 1;
    doc = first_doc();
    token = 0;
    load_flags();
#pragma unroll
    for (int r = 0; r < R; ++r) best[r] = Best<C>::none();
  }

  template <class Copy>
  __device__ void fetch(ColumnData& data, int i, Slice slice, Copy copy) const {
    if constexpr (Scaled) copy(data.scales[i], doc_scales[min(slice.first + i, slice.end - 1)]);
  }

  __device__ void absorb(Scores& scores, const Where<ColumnData>& where) {
    if constexpr (Scaled) {
#pragma unroll
      for (int i = 0; i < R * N; ++i) scores[i % R][i / R] *= layout.of_column(where.data.scales, i / R);
    }
    const int first_kept = mask(scores);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      // The document's first token that counts holds the place, and so wins if every product is -inf.
      if (best[r].token == kNoToken && first_kept != kNoToken) best[r].token = token + first_kept;
    }
#pragma unroll
    for (int i = 0; i < R * N; ++i) offer(best[i % R], scores[i % R][i / R], token + layout.column(i / R));
    token += Layout::kColumns;
    const bool ends = token >= int(params.tokens);
    if (ends) {
      ++doc;
      token = 0;
    }
    load_flags();
    if (ends) store(doc - 1);
  }

  __device__ void finish() const {}

 private:
  __device__ void load_flags() {
#pragma unroll
    for (int w = 0; w < kMaskWords; ++w) {
      const int own = token + w * kWarp + threadIdx.x % kWarp;
      flags[w] = own < int(params.tokens) && doc < int(params.docs);
      if (doc_mask && flags[w]) flags[w] = reinterpret_cast<const u8*>(doc_mask)[doc * params.tokens + own];
    }
  }

  // Sets the scores of the tokens that do not count to -inf. Gives the first column that counts, or kNoToken.
  __device__ int mask(Scores& scores) const {
    constexpr int kPerWord = N / kMaskWords;
    int first = kNoToken;
#pragma unroll
    for (int w = kMaskWords - 1; w >= 0; --w) {
      const u32 kept = __ballot_sync(kAllLanes, flags[w]);
      const u32 own = kept >> layout.column(0);
      if (kept) first = w * kWarp + __ffs(kept) - 1;
      if (kept == kAllLanes) continue;
#pragma unroll
      for (int i = 0; i < kPerWord * R; ++i) {
        const int c = i / R;
        const int r = i % R;
        if (!(own >> layout.column(c, 0) & 1)) scores[r][w * kPerWord + c] = -infinity<C>();
      }
    }
    return first;
  }

  // A greater product wins, and so does the first NaN.
  __device__ static void offer(Best<C>& best, C product, int token) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kSame<C, float>) {
      // max.NaN has one NaN only, so the bits change exactly when the product wins.
      const float greater = maximum(best.product, product);
      if (Winners && bit_cast<u32>(greater) != bit_cast<u32>(best.product)) best.token = token;
      best.product = greater;
      return;
    }
#endif
    if (!(product <= best.product) && !isnan(best.product)) best = {product, token};
  }

  // A masked row, and any row against an empty document, adds 0 and has no winner.
  __device__ void store(int ended) {
    Best<C> own = Best<C>::none();
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const Best<C> whole = Team{2}.reduce(best[r], Best<C>::merge);
      if (r == stored()) own = whole;
      best[r] = Best<C>::none();
    }
    const int row = layout.row(stored());
    if (stored() >= R || row >= int(params.rows) || !params.pairing.meets(row, ended)) return;
    const bool counts = row_counts && own.token != kNoToken;
    const i64 place = params.pairing.place(row, ended);
    if (maxima) maxima[place] = counts ? own.product * row_scale : 0;
    if constexpr (Winners) winners[place] = counts ? own.token : kNoToken;
  }
};

}  // namespace cupyops
