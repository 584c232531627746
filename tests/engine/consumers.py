"""The fused kernels that each consumer gets on a real card, found without compiling or running any."""

from contextlib import contextmanager
from unittest import mock

import cupy

import cupyops as ops
import cupysim
from cupyops._runtime import launch, plan, tuning
from tests.contrastive.cases import ALL_FORMS, make
from tests.search.test_machine_code import CALLS
from tests.support import bfloat16, float16, float32, laid_out
from tests.toolchain import is_fused

CONSUMERS = (*ALL_FORMS, "symmetric", "transposed_arcface", *CALLS, "maxsim", "short_maxsim")


@contextmanager
def planned_for(model, mainloop="sm80", **settings):
    card = launch.Hardware(model.multiprocessors, model.capability, model.block_shared_bytes)
    with (
        tuning.override(mainloop=mainloop, **settings),
        mock.patch.object(plan, "hardware", lambda device: card),
    ):
        yield


def fused_launches(consumer, width, dtype=bfloat16, learnt=True):
    """One for each kernel. A loss runs in whole rows and in small blocks, to reach all of its own."""
    launches = {}

    def record(self, *arguments):
        launches[self.kernel] = self

    with mock.patch.multiple(launch.Launch, __call__=record, call_with=record), cupysim.trace(execute=False):
        if consumer in CALLS:
            CALLS[consumer](make("supcon", 4, width, dtype).arguments["z"], metric="euclidean")
        elif "maxsim" in consumer:
            tokens = cupy.ones(
                (2, 64 if consumer == "maxsim" else 32, width), float32 if dtype == float16 else dtype
            )
            ops.maxsim_backward(1.0, tokens, tokens, precision="high")
        else:
            case = make(
                "nt_xent" if consumer == "symmetric" else consumer.removeprefix("transposed_"),
                16,
                width,
                dtype,
            )
            arguments = case.on_device()
            if consumer == "transposed_arcface":
                arguments["weight"] = laid_out(case.arguments["weight"], "transposed")
            symmetric = {"pairs_min_symmetric_rows": 0 if consumer == "symmetric" else 1 << 30}
            for budgets in ({}, {"pairs_block_bytes": 512, "pairs_max_whole_row": 0}):
                with tuning.override(**symmetric, **budgets):
                    ops.value_and_grad(case.loss, case.differentiable if learnt else case.embeddings)(
                        **arguments
                    )
    return [each for kernel, each in launches.items() if is_fused(kernel)]
