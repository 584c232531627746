"""The baseline for host time: the least that a loss on CuPy kernels can cost under torch's autograd."""

import cupy
import torch

FORWARD_LAUNCHES, BACKWARD_LAUNCHES = 4, 3

# Only the launch is timed, so the kernel does nothing.
_kernel = cupy.RawKernel(
    'extern "C" __global__ void bare(const float* x, const float* y, float* out, long long rows) {}', "bare"
)


class BareLoss(torch.autograd.Function):
    """Allocates a loss and one gradient per input, and makes seven launches. It checks nothing."""

    @staticmethod
    def forward(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        x, y = inputs[:2]
        loss = x.new_empty(())
        arguments = x.data_ptr(), y.data_ptr(), loss.data_ptr(), x.shape[0]
        for _ in range(FORWARD_LAUNCHES):
            _kernel((1,), (128,), arguments)
        return loss

    @staticmethod
    def backward(ctx, grad):
        inputs = ctx.saved_tensors
        gradients = tuple(map(torch.empty_like, inputs))
        arguments = grad.data_ptr(), inputs[0].data_ptr(), gradients[0].data_ptr(), inputs[0].shape[0]
        for _ in range(BACKWARD_LAUNCHES):
            _kernel((1,), (128,), arguments)
        return gradients
