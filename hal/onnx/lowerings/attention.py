"""Attention in its common forms, as `hal.layers` has it. The others follow the standard's definition."""

from hal.base import dtypes
from hal.graph import ops
from hal.graph.node import Node
from hal.graph.ops import elementwise
from hal.layers.arithmetic import add, at_most
from hal.layers.attention import attention, masked
from hal.onnx.lowerings.shapes import concatenated
from hal.onnx.site import Inline, Site
from hal.onnx.table import lowers


def _by_heads(x: Node, heads: int) -> Node:
    return ops.transpose(ops.reshape(x, (*x.shape[:2], heads, -1)), (0, 2, 1, 3))


@lowers("Attention")
def attend(site: Site, *operands: Node | None) -> Inline | tuple[Node, ...]:
    q, k, v, mask, past_k, past_v, lengths = [*operands, *[None] * 4][:7]
    assert q is not None and k is not None and v is not None
    s, rank = site.symbols, q.ndim
    has_window = any(site[f"{side}_window_size"] not in (None, -1) for side in ("left", "right"))
    is_rare = (
        site["softcap"] or site["softmax_precision"] or site.wants(3) or lengths is not None or has_window
    )
    # float16 keeps the definition's roundings, which ONNX's tests hold it to.
    if (
        is_rare
        or q.dtype != v.dtype
        or q.dtype == dtypes.float16
        or (mask is not None and mask.dtype in dtypes.INTEGERS)
    ):
        return site.defined(operands)
    if rank == 3:
        q, k, v = _by_heads(q, site["q_num_heads"]), *(_by_heads(x, site["kv_num_heads"]) for x in (k, v))
    past = 0 if past_k is None else past_k.shape[2]
    k, v = (
        new if old is None else concatenated(site, [old, new], 2) for old, new in ((past_k, k), (past_v, v))
    )
    batch, heads, queries, features = q.shape
    k = s.fit(k, (batch, s.fixed(k.shape[1]), k.shape[2], features))
    v = s.fit(v, (*k.shape[:3], v.shape[3]))
    if mask is not None:
        if not s.equal(mask.shape[-1], k.shape[2]):  # a short one is padded
            return site.defined(operands)
        scores = (batch, s.fixed(heads), queries, k.shape[2])[-mask.ndim :]
        mask = s.fit(mask, [1 if s.equal(n, 1) else whole for n, whole in zip(mask.shape, scores)])
    is_causal = site["is_causal"]
    if is_causal and past != 0:
        is_seen, is_causal = at_most(ops.iota(k.shape[2]), add(ops.iota((queries, 1)), past)), False
        if mask is None or mask.dtype == dtypes.bool_:
            mask = is_seen if mask is None else elementwise("and", mask, is_seen)
        else:
            mask = masked(mask, is_seen)
    q = s.fit(q, (batch, s.fixed(heads), queries, features))
    y = attention(q, k, v, mask, is_causal, site["scale"], blind_gives_zero=mask is not None)
    if rank == 3:
        y = ops.reshape(ops.transpose(y, (0, 2, 1, 3)), (batch, queries, y.shape[1] * y.shape[3]))
    return y, k, v
