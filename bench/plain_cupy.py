"""The peer "plain CuPy": each workload as array expressions. A loss returns its value and gradients."""

import cupy


def add(x1, x2):
    return x1 + x2


def gelu(x, approximate):
    return 0.5 * x * (1 + cupy.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def silu(x):
    return x / (1 + cupy.exp(-x))


def swiglu(gate, up):
    return silu(gate) * up


def swiglu_backward(grad, gate, up):
    sigmoid = 1 / (1 + cupy.exp(-gate))
    return grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid


def sum(x, axis):
    return x.sum(axis)


def softmax(x):
    powers = cupy.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def matmul(a, b):
    try:
        return a @ b
    except TypeError:  # the batched product of CuPy 14.2 has no bfloat16
        return (a.astype("f4") @ b.astype("f4")).astype(a.dtype)


def ema_update(target, online, momentum):
    for x, y in zip(target, online, strict=True):
        x += (1 - momentum) * (y - x)


def gather_rows(table, indices, check):
    return table[indices]


def _dot(x, y):
    return (x * y).sum(-1, keepdims=True)


def _normalized(x):
    """The unit rows, and a function that maps their gradient to the gradient with respect to x."""
    norm = cupy.sqrt(_dot(x, x))
    unit = x / norm
    return unit, lambda grad: (grad - unit * _dot(grad, unit)) / norm


def _cross_entropy(logits, labels):
    """The mean over the rows, and its gradient with respect to the logits."""
    rows, weights = cupy.arange(len(logits)), softmax(logits)
    value = -cupy.log(weights[rows, labels]).mean()
    weights[rows, labels] -= 1
    return value, weights / len(logits)


def cosine_embedding_loss(x1, x2, target):
    (u, back1), (v, back2) = _normalized(x1), _normalized(x2)
    cos, similar = _dot(u, v), target[:, None] > 0
    slope = cupy.where(similar, -1, cos > 0).astype(x1.dtype) / len(x1)
    return cupy.where(similar, 1 - cos, cupy.maximum(cos, 0)).mean(), back1(slope * v), back2(slope * u)


def byol_loss(prediction, target):
    (u, back), (v, _) = _normalized(prediction), _normalized(target)
    return (2 - 2 * _dot(u, v)).mean(), back(-2 / len(u) * v)


def triplet_margin_loss(anchor, positive, negative):
    near, far = anchor - positive, anchor - negative
    near_length, far_length = (cupy.sqrt(_dot(x, x) + 1e-6) for x in (near, far))
    terms = cupy.maximum(near_length - far_length + 1, 0)
    slope = (terms > 0).astype(anchor.dtype) / len(anchor)
    grad_positive, grad_negative = near * (-slope / near_length), far * (slope / far_length)
    return terms.mean(), -grad_positive - grad_negative, grad_positive, grad_negative


def nt_xent_loss(z1, z2, temperature):
    z, back = _normalized(cupy.concatenate([z1, z2]))
    logits = z @ (z.T / temperature)
    cupy.fill_diagonal(logits, -cupy.inf)
    value, weights = _cross_entropy(logits, (cupy.arange(len(z)) + len(z1)) % len(z))
    grad = back((weights @ z + weights.T @ z) / temperature)
    return value, grad[: len(z1)], grad[len(z1) :]


def info_nce_loss(query, key, negatives, temperature, in_batch_negatives):
    (q, back), (k, _), (n, _) = map(_normalized, (query, key, negatives))
    value, weights = _cross_entropy(cupy.concatenate([_dot(q, k), q @ n.T], axis=1) / temperature, 0)
    return value, back((weights[:, :1] * k + weights[:, 1:] @ n) / temperature)


def clip_loss(image, text, logit_scale):
    (u, back1), (v, back2) = _normalized(image), _normalized(text)
    logits, labels = logit_scale * u @ v.T, cupy.arange(len(u))
    (by_row, of_rows), (by_column, of_columns) = (_cross_entropy(x, labels) for x in (logits, logits.T))
    weights, factor = of_rows + of_columns.T, logit_scale / 2
    return (by_row + by_column) / 2, back1(weights @ v * factor), back2(weights.T @ u * factor)


def _standardised(z):
    centred = z - z.mean(0)
    deviation = cupy.sqrt((centred * centred).mean(0) + 1e-5)
    a = centred / deviation
    return a, lambda grad: (grad - grad.mean(0) - a * (grad * a).mean(0)) / deviation


def barlow_twins_loss(z1, z2, lambda_param):
    (a, back1), (b, back2) = _standardised(z1), _standardised(z2)
    correlation = a.T @ (b / len(a))
    miss = correlation.diagonal() - 1
    cupy.fill_diagonal(correlation, 0)
    value = (miss * miss).sum() + lambda_param * (correlation * correlation).sum()
    weights = 2 * lambda_param / len(a) * correlation
    cupy.fill_diagonal(weights, 2 / len(a) * miss)
    return value, back1(b @ weights.T), back2(a @ weights)
