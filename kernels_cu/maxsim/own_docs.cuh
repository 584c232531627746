// MaxSim's consumer where each query has documents of its own.
//
// The rows are the tokens of all queries and the columns those of all documents, so the scores that count
// lie along a diagonal. A thread block visits only the documents of the queries that have a row in it.
#pragma once
#include "common/indexing.cuh"
#include "maxsim/maxima.cuh"

namespace cupyops {

// The Pairing. Its results are (documents of all queries, a query's tokens).
struct OwnPairs {
  Extent query_tokens;
  i64 docs_per_query;

  __device__ int query(int row) const { return query_tokens.quotient(row); }
  __device__ int first_doc(int row) const { return query(row) * int(docs_per_query); }
  __device__ bool meets(int row, int doc) const { return u32(doc - first_doc(row)) < u32(docs_per_query); }
  __device__ i64 place(int row, int doc) const { return (doc - query(row)) * query_tokens.size + row; }
};

template <class Layout, bool Scaled, bool Winners>
struct OwnMaxima : Maxima<Layout, Scaled, Winners, OwnPairs> {
  using Base = Maxima<Layout, Scaled, Winners, OwnPairs>;
  using Base::Base, Base::first_doc, Base::params;

  __device__ auto slices(const MatmulShape& shape) const {
    const int last_row = min(i64(blockIdx.x + 1) * Layout::kBlockRows, params.rows) - 1;
    const int block_end = params.pairing.first_doc(last_row) + params.pairing.docs_per_query;
    const int begin = min(first_doc(), block_end);
    const int end = min(begin + int(params.docs_per_split), block_end);
    SliceCursor<Layout::kColumns, true> cursor(shape);
    cursor.first = begin * int(params.tokens);
    cursor.split_end = end * int(params.tokens);
    cursor.end = min(cursor.first + int(params.tokens), cursor.split_end);
    return cursor;
  }
};

}  // namespace cupyops
