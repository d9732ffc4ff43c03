"""Multi-head self-attention.

PyTorch's fused CPU kernel is no faster in bfloat16 than in float32. CPUs that use oneDNN therefore compute attention
from oneDNN's matrix products, one head at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from devit_model.backends import onednn
from devit_model.backends.onednn import can_use_onednn, linear

_MAX_CHUNK_SCORE_COUNT = 1 << 20  # The scores of one chunk of queries fit in the CPU cache.
_MIN_CHUNK_QUERY_COUNT = 256
_MIN_PER_HEAD_TOKEN_COUNT = 300  # For shorter sequences, the overhead of one call per head exceeds the gain.
_KEY_SAMPLE_STRIDE = 16
_SCORE_SHIFT = 72.0  # Supports scores from -15, below which a weight underflows, to 66.
_MAX_SIGMOID_WEIGHT = 2.0**-8  # Up to this value, sigmoid(x) equals exp(x) within the precision of bfloat16.


def compute_attention(qkv: Tensor) -> Tensor:
    """Compute scaled dot-product self-attention.

    Args:
        qkv: Queries, keys and values, shape [batch_size, token_count, 3, head_count, head_width].

    Returns:
        Shape [batch_size, token_count, head_count * head_width].
    """
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)  # [batch_size, head_count, token_count, head_width]
    if not (qkv.is_cpu and onednn.is_onednn_enabled()):
        return _merge_heads(F.scaled_dot_product_attention(queries, keys, values))

    # Softmax is invariant to a shift of the keys. Subtracting the mean of a sample of them keeps the scores small, and
    # makes each query's maximum score non-negative.
    key_mean = keys[:, :, ::_KEY_SAMPLE_STRIDE].detach().mean(2, keepdim=True)
    keys = keys.clone(memory_format=torch.contiguous_format).sub_(key_mean).mul_(keys.shape[3] ** -0.5)
    if qkv.shape[1] < _MIN_PER_HEAD_TOKEN_COUNT or not can_use_onednn(qkv):
        return _merge_heads((queries @ keys.mT).softmax(-1) @ values)

    attend = _attend_with_sigmoid if qkv.dtype == torch.bfloat16 else _attend_with_softmax
    outputs = attend(*(tensor.contiguous().flatten(0, 1) for tensor in (queries, keys, values)))
    return _merge_heads(outputs.unflatten(0, (len(qkv), -1)))


def _merge_heads(outputs: Tensor) -> Tensor:
    """Reshape [batch_size, head_count, token_count, head_width] to [batch_size, token_count, width]."""
    return outputs.transpose(1, 2).flatten(2)


def _attend_with_softmax(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute attention from scaled keys. The arguments and the result are [head_count, token_count, head_width]."""
    outputs = []
    for head_index, query_chunk in _split_queries(queries):
        weights = linear(query_chunk, keys[head_index]).softmax(1)
        outputs.append(linear(weights, values[head_index].T))
    return torch.cat(outputs).view_as(values)


def _attend_with_sigmoid(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute the same as `_attend_with_softmax`. The scores are never rounded to bfloat16, so it is more accurate.

    oneDNN cannot fuse an exponential into a matrix product, but it can fuse a sigmoid, and sigmoid(x) ≈ exp(x) far
    below zero. A head whose shifted scores are too close to zero falls back to softmax.
    """
    shift = keys.new_full(keys.shape[1:2], -_SCORE_SHIFT)
    weighted_sums = []
    weight_sums = []
    for head_index, query_chunk in _split_queries(queries):
        weights = linear(query_chunk, keys[head_index], shift, "sigmoid")
        weighted_sums.append(linear(weights, values[head_index].T))
        weight_sums.append(weights.sum(1))
    normalizers = torch.cat(weight_sums).view(len(values), -1, 1)  # [head_count, token_count, 1]
    outputs = torch.cat(weighted_sums).view_as(values).div_(normalizers)
    needs_softmax = normalizers.amax((1, 2)) > _MAX_SIGMOID_WEIGHT
    if needs_softmax.any():
        outputs[needs_softmax] = _attend_with_softmax(
            queries[needs_softmax], keys[needs_softmax], values[needs_softmax]
        )
    return outputs


def _split_queries(queries: Tensor) -> list[tuple[int, Tensor]]:
    """Split each head's queries into chunks, and return (head index, chunk) pairs in order."""
    token_count = queries.shape[1]
    chunk_count = 1 + min(token_count**2 // _MAX_CHUNK_SCORE_COUNT, token_count // _MIN_CHUNK_QUERY_COUNT)
    return [
        (head_index, query_chunk)
        for head_index, head_queries in enumerate(queries)
        for query_chunk in head_queries.chunk(chunk_count)
    ]
