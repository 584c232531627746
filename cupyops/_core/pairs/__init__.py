"""The Pairs engine: losses over all pairs of rows, in memory that is linear in the rows.

A loss starts as a `Problem`. The function of its name in `problems` makes one: it checks every argument and
launches nothing, so a rank can call it before it communicates.

    problem = problems.nt_xent_loss(Call("nt_xent_loss"), z1, z2, temperature, normalize, reduction)
    value, state = forward(problem)
    dz1, dt = backward(problem, state, grad, ("z1", "temperature"))

`answer` serves the public functions, and does both passes on one workspace.

State. One array in the value's type, of shape `objective.state_shape(rows)` for the rows of the first
argument. With the reduction "none" the value has shape `state_shape(rows)[:1]`, else (). `backward` needs a
Problem made of the same arguments. It repeats no forward pass and computes only what `wrt` names, which may
be any key of `problem.embeddings` or `problem.parameters`. For the gradient of a parameter, at least one
parameter must have been a device array in `forward`. `grad` is a float or an array of any float type and
strides, and is applied before anything is rounded.

Several ranks. Each makes its Problem from its own arrays, gathers in rank order those that
`problem.to_gather()` returns, and runs both passes on `problem.among(gathered, rank)`. Value and state cover
this rank's terms and keep their shapes. The gradient of a gathered argument has the gathered shape and the
value's type, unrounded, and includes this rank's own rows: sum it over the ranks, keep the rank's slice and
round. Then the ranks' average of a mean loss, and of its gradients, is that of one process.

Nothing waits for the device, and all memory comes from CuPy's current allocator.

The files, in the order of a call: `problems` checks, `table` arranges the rows, `plan` chooses the launches
around the logits, `blocks` (cuBLAS) or `tiles` (tensor cores) makes the logits, and `engine` runs it all.
"""

from . import problems
from .engine import answer, backward, forward
from .problems import OBJECTIVES, Objective, Problem

__all__ = ["OBJECTIVES", "Objective", "Problem", "answer", "backward", "forward", "problems"]
