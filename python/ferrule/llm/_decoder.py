"""The one decoder that serves every family. It only records ops."""

from typing import Any, NamedTuple

import ferrule as fr
from ferrule import ops
from ferrule.llm._cache import Cache
from ferrule.llm._config import Config
from ferrule.llm._weights import Layer, Linear, Weights

RowLimit = int | fr.Param | None


class Places(NamedTuple):
    """Where the rows' tokens stand, as `ops.rope_attention` takes that."""

    position: fr.Param | fr.Tensor
    page_table: fr.Tensor
    sequence: fr.Tensor | None = None


class Decoder:
    """Has the activations for up to `rows` tokens. Those between two ops are of type `passed`."""

    def __init__(
        self,
        dev: fr.Device,
        c: Config,
        weights: Weights,
        precision: str,
        passed: fr.DType,
        rows: int,
    ) -> None:
        self.config, self._weights, self._precision = c, weights, precision
        self.residual = dev.empty((rows, c.width), fr.f32)
        self._qkv = dev.empty((rows, c.heads + 2 * c.kv_heads, c.head_dim), passed)
        self._mixed = dev.empty((rows, c.heads, c.head_dim), passed)
        self._hidden = dev.empty((1 + c.mlp_bias, rows, c.hidden), passed)
        self._branch = dev.empty((2 * c.is_gemma, rows, c.width), fr.f32)
        self._embedding_scale = dev.full(c.width, c.width**0.5) if c.is_gemma else None

    def layers(
        self, cb: fr.CommandBuffer, cache: Cache, ids: fr.Tensor, places: Places, rows: RowLimit
    ) -> None:
        """Runs the first `rows` of `ids` through all layers, into `residual`."""
        c, size = self.config, len(ids)
        x, qkv, mixed = self.residual[:size], self._qkv[:size], self._mixed[:size]
        flat_qkv, flat_mixed = qkv.reshape(size, -1), mixed.reshape(size, -1)
        tables = {rope: (both[0], both[1]) for rope, both in cache.tables.items()}
        hidden = [part[:size] for part in self._hidden]
        shared: dict[str, Any] = {"eps": c.eps, "precision": self._precision, "rows": rows}

        def add_branch(source: fr.Tensor, w: Linear, norm: fr.Tensor | None) -> None:
            if norm is None:
                ops.matmul(cb, source, w.matrix, x, bias=w.bias, residual=x, **shared)
                return
            raw, normed = self._branch[:, :size]
            ops.matmul(cb, source, w.matrix, raw, bias=w.bias, **shared)
            ops.rms_norm(cb, raw, norm, normed, c.eps, rows=rows)
            ops.add(cb, x, normed, x, rows=rows)

        def gate(w: Layer) -> None:
            options: dict[str, Any] = shared | {"norm": w.mlp_norm, "activation": c.activation}
            if not c.mlp_bias:
                ops.gated_matmul(cb, x, w.gate.matrix, w.up.matrix, hidden[0], **options)
                return
            ops.matmul(cb, x, w.gate.matrix, hidden[0], bias=w.gate.bias, **options)
            ops.matmul(cb, x, w.up.matrix, hidden[1], bias=w.up.bias, norm=w.mlp_norm, **shared)
            ops.mul(cb, hidden[0], hidden[1], hidden[0], rows=rows)

        ops.embedding(cb, ids, self._weights.embedding, x, rows=rows)
        if self._embedding_scale is not None:
            ops.mul(cb, x, self._embedding_scale, x, rows=rows)
        for n, (w, (rope, window)) in enumerate(zip(self._weights.layers, c.layers, strict=True)):
            matrix, bias = w.qkv
            ops.matmul(cb, x, matrix, flat_qkv, bias=bias, norm=w.attention_norm, **shared)
            ops.rope_attention(
                cb,
                qkv,
                *tables[rope],
                cache.keys[n],
                cache.values[n],
                mixed,
                places.position,
                q_norm=w.q_norm,
                k_norm=w.k_norm,
                scale=c.score_scale,
                window=window,
                page_table=places.page_table,
                sequence=places.sequence,
                **shared,
            )
            add_branch(flat_mixed, w.out, w.after_attention_norm)
            gate(w)
            add_branch(hidden[0], w.down, w.after_mlp_norm)

    def head(self, cb: fr.CommandBuffer, x: fr.Tensor, logits: fr.Tensor, rows: RowLimit) -> None:
        w, eps = self._weights, self.config.eps
        ops.matmul(
            cb, x, w.head, logits, norm=w.norm, eps=eps, precision=self._precision, rows=rows
        )
