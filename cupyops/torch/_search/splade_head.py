"""Puts `splade_pool` into a SparseEncoder of sentence-transformers.

A saved model names the class of each of the peer's modules, so those keep their classes. The output embedding
only stops multiplying, and the pooling gets another `forward`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from sentence_transformers import SparseEncoder
from sentence_transformers.base.modules import Router, Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling
from torch import Tensor, nn

from .._interop.call import TracedCall
from .splade import splade_pool


@dataclass
class DeferredLogits:
    """The factors of the logits, which pass through the peer's modules in their place."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    @property
    def ndim(self) -> int:
        """All that the peer asks of logits."""
        return self.hidden.ndim


class DeferredLinear(nn.Linear):
    """An output embedding whose product is left to the pooling."""

    def forward(self, hidden: Tensor) -> DeferredLogits:  # type: ignore[override]
        return DeferredLogits(hidden, self.weight, self.bias)


def _padded(hidden: Tensor, bounds: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """The texts and their mask, from the one long sequence that the peer makes for FlashAttention."""
    positions = bounds[:-1, None] + torch.arange(longest, device=bounds.device)
    mask = positions < bounds[1:, None]
    return hidden[0, positions.clamp(max=hidden.shape[1] - 1)], mask


def _pool(pooling: SpladePooling, features: dict[str, Any]) -> dict[str, Any]:
    logits = features["token_embeddings"]
    if isinstance(logits, Tensor):  # from another route, or from an output embedding that has been replaced
        return SpladePooling.forward(pooling, features)
    if pooling.pooling_strategy != "max":
        call = TracedCall("fuse_splade_head")
        raise ValueError(call.message("pooling_strategy", "stay 'max'", repr(pooling.pooling_strategy)))
    del features["token_embeddings"]
    if "cu_seq_lens_q" in features:
        hidden, mask = _padded(logits.hidden, features["cu_seq_lens_q"], features["max_length_q"])
    else:
        hidden = logits.hidden
        mask = features["attention_mask"].bool()
    pooled = splade_pool(hidden, logits.weight, logits.bias, mask=mask, precision="auto")
    if pooling.activation_function == "log1p_relu":
        pooled = pooled.log1p()
    if pooling.embedding_dimension is None:
        pooling.embedding_dimension = pooled.shape[1]
    # Autocast runs the peer's log1p in float32.
    is_autocast = torch.is_autocast_enabled(pooled.device.type)
    features["sentence_embedding"] = pooled if is_autocast else pooled.to(logits.weight.dtype)
    return features


def _routes(modules: Iterable[nn.Module]) -> list[list[nn.Module]]:
    """Each sequence of modules that an input may take."""
    routes: list[list[nn.Module]] = [[]]
    for module in modules:
        branches = [[module]]
        if isinstance(module, Router):
            branches = [route for each in module.sub_modules.values() for route in _routes(each)]
        routes = [route + branch for route in routes for branch in branches]
    return routes


def _output_embedding(module: nn.Module) -> nn.Linear | None:
    """That of a masked language model in torch, if it is a plain linear layer."""
    if not isinstance(module, Transformer):
        return None
    if module.transformer_task != "fill-mask" or module.backend != "torch":
        return None
    layer = module.model.get_output_embeddings()
    return layer if type(layer) in (nn.Linear, DeferredLinear) else None


def _gives_the_logits(layer: nn.Linear, language_model: nn.Module) -> bool:
    """Tries it on a few tokens. Some models add to the layer's result, or never call it."""
    if isinstance(layer, DeferredLinear):
        return True
    results: list[tuple[Tensor, Tensor]] = []
    modes = {module: module.training for module in language_model.modules()}
    tokens = torch.ones((1, 8), dtype=torch.int64, device=layer.weight.device)
    try:
        language_model.eval()  # so that dropout draws no random number
        with torch.no_grad(), layer.register_forward_hook(lambda _, __, x: results.append((x, x.clone()))):
            output = language_model(input_ids=tokens, attention_mask=tokens, return_dict=True)
    finally:
        for module, training in modes.items():
            module.training = training
    return len(results) == 1 and output.logits is results[0][0] and torch.equal(*results[0])


def _is_max_pooling(module: Any) -> bool:
    return type(module) is SpladePooling and module.pooling_strategy == "max"


def fuse_splade_head(model: SparseEncoder) -> SparseEncoder:
    """Makes one `splade_pool` of a masked language model's output embedding and the pooling after it.

    The model then makes no (texts, tokens, words) array. It keeps its parameters, and what it saves loads
    without cupyops. Its features no longer have "token_embeddings", which were the logits.

    Args:
        model: changed in place. It needs a "fill-mask" `Transformer` and then a `SpladePooling("max")`, with
            either activation, which may be inside a `Router`. Every such pair is fused.

    Returns:
        The model.

    Example:
        >>> before = model.encode(["a cat"], convert_to_sparse_tensor=False)
        >>> after = fuse_splade_head(model).encode(["a cat"], convert_to_sparse_tensor=False)
        >>> torch.allclose(before, after, atol=1e-5)
        True
    """
    call = TracedCall("fuse_splade_head")
    if not isinstance(model, SparseEncoder):
        raise ValueError(call.message("model", "be a SparseEncoder", type(model).__name__))
    # Routes may share a language model, which must keep its logits if any of them needs those.
    followers: dict[nn.Linear, list[Any]] = {}
    owners: dict[nn.Linear, Any] = {}
    for route in _routes(model.children()):
        for module, following in zip_longest(route, route[1:]):
            if (layer := _output_embedding(module)) is not None:
                followers.setdefault(layer, []).append(following)
                owners[layer] = module.model
    layers = [layer for layer, each in followers.items() if all(map(_is_max_pooling, each))]
    if not layers:
        needed = (
            "have a 'fill-mask' Transformer with a linear output embedding, and then SpladePooling('max')"
        )
        raise ValueError(call.message("model", needed, [type(each).__name__ for each in model.children()]))
    for layer in layers:
        if not _gives_the_logits(layer, owners[layer]):
            needed = "have logits that are the result of its output embedding"
            raise ValueError(call.message("model", needed, type(owners[layer]).__name__))
    for layer in layers:
        layer.__class__ = DeferredLinear
        for pooling in followers[layer]:
            pooling.forward = partial(_pool, pooling)
    return model
