"""ArcFace with its classes sharded over the ranks."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from ..._op.arguments import Precision
from ..._runtime.call import Call
from .._interop.internals import is_averaged_by_ddp
from .._interop.roll_call import refusing_together
from .._losses.margin_softmax import margin_softmax_loss
from ._shared import call_of, checked_precision, follow, world


def _rank_and_size() -> tuple[int, int]:
    group = world()
    return (0, 1) if group is None else (group.rank(), group.size())


def _with_gradient_times(x: Tensor, factor: float) -> Tensor:
    return x.detach() + (x - x.detach()) * factor


class ShardedArcFaceLoss(torch.nn.Module):
    """`ArcFaceLoss`, for more classes than one GPU holds. Each rank of the default process group has some.

    The parameter `W` is this rank's columns of the (D, classes) matrix, as `torch.chunk` splits them. Its
    gradient is that of one process on the whole batch, so keep the module outside DDP. In `state_dict` it is
    a DTensor, which `torch.distributed.checkpoint` loads on any number of ranks, or into `ArcFaceLoss`.

    Args:
        num_classes, embedding_size: the sizes of the whole `W`. Make the module after the process group.
        margin: m, in degrees. The attribute `margin` holds it in radians.
        scale: the logits' multiplier.
        cos_margin: taken from the label's cosine, as in CosFace.
        precision: "high" rounds float32 rows for their products; "auto" does so under autocast or TF32.

    Call:
        embeddings, labels: this rank's (N, D), and (N,) integers in [0, classes) on any device.

    Returns:
        A scalar: the sum of this rank's terms over the ranks' average count.

    Example:
        >>> loss = ShardedArcFaceLoss(2, 2, margin=60, scale=2).to(device)
        >>> _ = torch.nn.init.eye_(loss.W)
        >>> round(loss(torch.eye(2, device=device), torch.tensor([0, 1])).item(), 4)  # log(1 + exp(−1))
        0.3133

    An et al., "Partial FC: Training 10 Million Identities on a Single Machine", 2021.
    """

    def __init__(
        self,
        num_classes: int,
        embedding_size: int,
        margin: float = 28.6,
        scale: float = 64,
        *,
        cos_margin: float = 0.0,
        precision: Precision = "auto",
    ) -> None:
        super().__init__()
        call = Call(type(self).__name__)
        self.num_classes = call.integer("num_classes", num_classes, 1)
        width = call.integer("embedding_size", embedding_size, 1)
        self.margin = math.radians(call.finite("margin", margin, 0, 180))
        self.scale = call.positive("scale", scale)
        self.cos_margin = call.finite("cos_margin", cos_margin)
        self.precision = checked_precision(call, precision)
        self._place = rank, size = _rank_and_size()
        chunk = math.ceil(self.num_classes / size)
        self._classes = range(self.num_classes)[rank * chunk : (rank + 1) * chunk]
        # Ranks that share a seed get different shards, and their generators stay in step.
        seed = int(torch.randint(2**31, (), device="cpu"))
        generator = torch.Generator().manual_seed(seed + rank)
        shard = torch.randn(width, len(self._classes), generator=generator, device="cpu")
        self.W = torch.nn.Parameter(shard.to(torch.get_default_device()))

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        call = call_of(self)
        if self._place != _rank_and_size():
            needed = "have the rank and size that it had when the module was made, {} and {}".format(
                *self._place
            )
            raise ValueError(call.message("the default process group", needed, _rank_and_size()))
        ranks = self._place[1]
        if ranks > 1 and not torch.compiler.is_compiling() and is_averaged_by_ddp(self.W):
            needed = "stay outside DistributedDataParallel, which would mix the ranks' classes"
            raise ValueError(call.message("the module", needed, "one inside it"))
        with refusing_together(world(), embeddings, self.W):
            labels = call.tensor("labels", labels).to(call.tensor("embeddings", embeddings).device)
        follow(self, self.W, embeddings)
        embeddings = embeddings.to(torch.promote_types(embeddings.dtype, self.W.dtype))  # to round once
        # No DDP averages W's gradient. Scaling the small tensors on either side saves a pass over it.
        loss = margin_softmax_loss(
            _with_gradient_times(embeddings, ranks),
            self.W.t(),
            labels,
            scale=self.scale,
            arc_margin=self.margin,
            cos_margin=self.cos_margin,
            precision=self.precision,
            group=world(),
        )
        return _with_gradient_times(loss, 1 / ranks)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if dist.is_available() and (group := dist.group.WORLD) is not None:
            # On another kind of device the DTensor would be a copy, and a checkpoint would load into that.
            mesh = DeviceMesh.from_group(group, self.W.device.type)
            shape = torch.Size((len(self.W), self.num_classes))
            destination[f"{prefix}W"] = DTensor.from_local(
                destination[f"{prefix}W"], mesh, [Shard(1)], shape=shape, stride=(self.num_classes, 1)
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *others: Any, **options: Any
    ) -> None:
        """It takes the whole matrix, sharded or not. A lone shard could be any rank's."""
        whole = state_dict.get(key := f"{prefix}W")
        shape = len(self.W), self.num_classes
        if isinstance(whole, Tensor) and whole.shape != shape:
            errors: list[str] = others[-1]
            errors.append(f"size mismatch for {key}: got {tuple(whole.shape)}, and the whole is {shape}.")
            return
        if isinstance(whole, DTensor):
            is_alike = whole.placements == (Shard(1),) and whole.device_mesh.size() == self._place[1]
            state_dict[key] = (
                whole.to_local()
                if is_alike
                else whole.full_tensor()[:, self._classes.start : self._classes.stop]
            )
        elif isinstance(whole, Tensor):
            state_dict[key] = whole[:, self._classes.start : self._classes.stop]
        super()._load_from_state_dict(state_dict, prefix, *others, **options)
