"""Texts as the matmul engine multiplies them: the tokens of all, one under another."""

from typing import NamedTuple

from ..._runtime import params
from ..._runtime.dtypes import BOOL, FLOAT32, DType, product_type, promote
from ..._runtime.launch import template
from ..._runtime.layout import PACK_BYTES, Layout, Shape, round_up
from ..._runtime.plan import Plan, View
from ..map import record_copy
from ..matmul import Operand, record_stage, share_rows


class Texts(NamedTuple):
    tokens: View  # (texts, tokens, width), or (queries, texts, tokens, width)
    mask: View | None  # without the width

    def part(self, texts: range | int) -> "Texts":
        return Texts(self.tokens[texts], self.mask and self.mask[texts])


class Format(NamedTuple):
    """The format of the rows that are multiplied."""

    dtype: DType
    pitch: int
    scaled: bool

    @classmethod
    def of(cls, query: View, docs: View, precision: str) -> "Format":
        common = promote([query.dtype, docs.dtype])
        dtype = product_type(common, precision)
        return cls(dtype, round_up(query.shape[-1], PACK_BYTES // dtype.itemsize), scaled=dtype != common)

    @property
    def column_bytes(self) -> int:
        """Of the consumer's ColumnData, for each column."""
        return FLOAT32.itemsize * self.scaled

    def fits(self, x: View) -> bool:
        return not self.scaled and (x.dtype, x.shape[-1]) == (self.dtype, self.pitch) and x.layout.is_dense

    def staged_bytes(self, x: View) -> int:
        """Of one of its texts."""
        return 0 if self.fits(x) else x.shape[-2] * self.pitch * self.dtype.itemsize


def dense_mask(plan: Plan, mask: View | None) -> View | None:
    if mask and not (mask.dtype == BOOL and mask.layout._replace(misalignment=0).is_dense):
        return record_copy(plan, mask, BOOL)
    return mask


def staged(plan: Plan, texts: Texts, form: Format) -> Operand:
    """Tokens that have the format are read where they lie."""
    x = texts.tokens
    count, tokens, width = x.shape
    place = range(count * tokens)
    mask = dense_mask(plan, texts.mask)
    mask = mask and flat(mask)
    if form.fits(x):
        rows = x.strided((len(place), width), (width * x.dtype.itemsize, x.dtype.itemsize))
        return Operand(place, rows, None, mask)
    rows = plan.empty((len(place), form.pitch), form.dtype)
    scales = plan.empty((len(place),), FLOAT32) if form.scaled else None
    record_stage(
        plan,
        "maxsim/stage.cuh",
        template("TokenScaler", x.dtype, form.dtype, form.scaled),
        {"tokens": params.shape((count, tokens)), "strides": params.strides(x.layout.strides(x.shape))},
        (x, rows, scales),
        dtype=form.dtype,
        rows=len(place),
        width=width,
        pitch=form.pitch,
        share=share_rows(
            plan.hardware, len(place), PACK_BYTES // form.dtype.itemsize, form.pitch, x.dtype, [x]
        ),
    )
    return Operand(place, rows, scales, mask)


def reshaped(dense: View, shape: Shape) -> View:
    return dense.strided(shape, Layout.fresh(shape, dense.dtype).byte_strides)


def flat(dense: View) -> View:
    return reshaped(dense, (dense.size,))
