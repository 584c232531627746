"""All workloads, in the order of their importance. A run that meets its deadline loses only the last."""

from bench.adamw import ADAMW_WORKLOADS, MATMUL_BACKWARD
from bench.batch_statistics import SIGREG_STEP, SINKHORN, VICREG_STEP
from bench.guides import GUIDE_STEPS
from bench.maxsim import MAXSIM_SCORES, MAXSIM_STEP, OWN_DOCS_STEP, SPLADE_STEP
from bench.names import COMPILED, CUPY, FORCED
from bench.retrieval import KMEANS_STEP, QUANTISED, RETRIEVAL_STEPS
from bench.search import FEW_QUERIES, SEARCH_STEPS, TOPK_STEPS
from bench.training import (
    CROSS_ENTROPY_WORKLOADS,
    DINO_STEP,
    NORM_WORKLOADS,
    SOFT_CROSS_ENTROPY_STEP,
    SOFTMAX_WORKLOADS,
)
from bench.workloads import AUTOCAST_WORKLOADS, METRIC_STEPS, WORKLOADS

# Those with the main targets of docs/performance.md.
MAIN = [
    *(*AUTOCAST_WORKLOADS, *TOPK_STEPS, MAXSIM_STEP, SPLADE_STEP, DINO_STEP, SIGREG_STEP),
    *(*NORM_WORKLOADS, *CROSS_ENTROPY_WORKLOADS, *ADAMW_WORKLOADS, *FEW_QUERIES),
]
OTHERS = [
    *(*WORKLOADS, *METRIC_STEPS, *SEARCH_STEPS, VICREG_STEP, SOFT_CROSS_ENTROPY_STEP),
    *(SINKHORN, *SOFTMAX_WORKLOADS, MATMUL_BACKWARD, MAXSIM_SCORES, OWN_DOCS_STEP),
    *(*QUANTISED, KMEANS_STEP, *RETRIEVAL_STEPS, *GUIDE_STEPS),
]
ALL = [*MAIN, *OTHERS]
# Those of `make bench`. Their compiled peers take seconds to build, where a large search's takes minutes.
HEADLINE = [*AUTOCAST_WORKLOADS, MAXSIM_STEP, DINO_STEP, *FEW_QUERIES]


def urgency(workload, dtype, contender):
    """Sorts the cases. Every workload has its usual type before any has its second."""
    compiles = contender == COMPILED  # which takes seconds, and longest for a search's unrolled chunks
    is_main = workload in MAIN and not (compiles and workload in TOPK_STEPS)
    # A wrong kernel could end the run, and the default's figures matter more.
    return contender in FORCED, not is_main, compiles, contender == CUPY, workload.types.index(dtype)
