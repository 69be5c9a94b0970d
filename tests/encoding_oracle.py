"""Each encoding in place of RoPE as its paper states it: pair by pair, and in float64.

Only the values of the parameters come from the plugin. T5's buckets and ALiBi's slopes are those
of transformers.
"""

import math

import tiny
import torch
from transformers import AttentionInterface
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.t5.modeling_t5 import T5Attention


def sinusoid(position, width):
    waves = (math.sin, math.cos)
    values = [waves[n % 2](position / 10000 ** ((n - n % 2) / width)) for n in range(width)]
    return torch.tensor(values, dtype=torch.float64)


def _flow(w, count, recursion):
    width = len(w["start"])
    speeds = [10000 ** (-n / width) for n in range(0, width, 2)]
    rotation = torch.block_diag(
        *(torch.tensor([[0, s], [-s, 0]], dtype=torch.float64) for s in speeds)
    )
    first = {"start": sinusoid(0, width), "w1": torch.eye(width)}
    first["w2"] = rotation.matrix_exp() if recursion else rotation
    w = {name: value + first.get(name, 0) for name, value in w.items()}

    def h(t, v):
        bias = w["b1"] if recursion else w["b1"] + t * w["time"]
        return (w["w2"] @ torch.tanh(w["w1"] @ v + bias) + w["b2"]) / (1 if recursion else 0.1)

    path, dt = [w["start"]], 0.1
    for p in range(count):
        t, v = p * dt, path[-1]
        k1 = h(t, v)
        k2 = h(t + dt / 2, v + dt / 2 * k1)
        k3 = h(t + dt / 2, v + dt / 2 * k2)
        k4 = h(t + dt, v + dt * k3)
        path.append(k1 if recursion else v + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4))
    return torch.stack(path)


def _embedded(method, o, w, x, ids, positions):
    width = x.shape[-1]
    waves = torch.stack([sinusoid(p, width) for p in positions])
    scale = o.get("scale", width**-0.5)
    if method == "sinusoidal":
        return x + scale * waves
    if method == "learned":
        return x + w["positions"][positions]
    if method == "multiplicative":
        return x * waves
    if method == "floater":
        return x + scale * _flow(w, max(positions), o.get("recursion"))[positions]
    if method == "complex":
        plain = 10000 ** (-torch.arange(0, width, 2).double() / width)
        word = torch.complex(x[..., 0::2], x[..., 1::2])
        phase = plain * (1 + w["detuning"][ids]) * torch.tensor(positions)[:, None] + word.angle()
        return torch.view_as_real(torch.polar(word.abs(), phase)).flatten(-2)
    return x


def _xpos(module, q, keys, distances, o):
    config = module.config
    kind = (getattr(config, "layer_types", None) or [None] * 9)[module.layer_idx]
    own = config.rope_parameters.get(kind, config.rope_parameters)
    d = int(q.shape[-1] * own.get("partial_rotary_factor", 1)) * getattr(module, "use_rope", 1)
    i = torch.arange(0, d, 2).double()

    def paired(x):
        if config.model_type in tiny.INTERLEAVED:
            return torch.complex(x[..., 0:d:2], x[..., 1:d:2])
        return torch.complex(x[..., : d // 2], x[..., d // 2 : d])

    fade = ((i / d + 0.4) / 1.4) ** (distances[:, None] / o.get("scale_base", 512))
    rotation = torch.polar(fade, distances[:, None] * own["rope_theta"] ** (-i / d))
    return (paired(q) * paired(keys).conj() * rotation).real.sum(-1) + (q * keys)[..., d:].sum(-1)


def _row(module, method, o, w, q, keys, p, js, scale, cap):
    """Return one query's scores ``[B, H, S]``, and what is added to each value."""
    layer, heads, width = module.layer_idx, q.shape[1], module.config.hidden_size
    n, m = torch.tensor([p - j for j in js]), o.get("max_distance")

    def dot(a, b):
        return (a * b).sum(-1)

    def projected(name, vectors):
        return torch.einsum("hdw,sw->hsd", w.get(f"{name}_{layer}", w.get(name)), vectors)

    def t5():
        buckets = T5Attention._relative_position_bucket(-n, False, o["buckets"], m)
        return w["bias"][:, buckets]

    if method == "alibi":
        bias = build_alibi_tensor(torch.ones(1, 2), heads, torch.float64)[:, 0, 1:] * -n
        return cap(dot(q, keys) * scale) + bias, 0
    if method == "xpos":
        return cap(_xpos(module, q, keys, n.double(), o) * scale), 0
    if method == "shaw":
        on_keys, on_values = (w[f"{name}_{layer}"][n.clamp(max=m)] for name in ("keys", "values"))
        return cap(dot(q, keys) * scale) + dot(q, on_keys) * scale, on_values
    if method == "transformer-xl":
        r = projected("keys", torch.stack([sinusoid(p - j, width) for j in js]))
        u, v = w["u"][:, None], w["v"][:, None]
        return cap(dot(q + u, keys) * scale) + dot(q + v, r) * scale, 0
    if method == "t5":
        return cap(dot(q, keys) * scale) + t5(), 0
    if method == "tupe":
        table = w["positions"] - w["positions"].mean(1, keepdim=True)
        table = table / (table.square().mean(1, keepdim=True) + 1e-5).sqrt()
        among = dot(projected("queries", table[[p]]), projected("keys", table[js]))
        among = among * scale / math.sqrt(2) + t5()
        among = torch.where(torch.tensor(js) == 0, w["first"][:, None], among)
        return cap(dot(q, keys) * scale / math.sqrt(2)) + among, 0
    if method == "deberta":
        forth, back = (w["distances"][(x + m).clamp(0, 2 * m - 1)] for x in (n, -n))
        terms = dot(q, projected("keys", forth)) + dot(keys, projected("queries", back))
        return cap(dot(q, keys) * scale / math.sqrt(3)) + terms * scale / math.sqrt(3), 0
    return cap(dot(q, keys) * scale), 0


def _attend(module, q, k, v, mask, scaling, softcap=None, oracle=None, **_):
    method, o, w, positions = oracle
    config = module.config
    kind = (getattr(config, "layer_types", None) or [None] * 9)[module.layer_idx]
    sliding = None if kind == "full_attention" else getattr(config, "sliding_window", None)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))

    def cap(scores):
        return softcap * torch.tanh(scores / softcap) if softcap else scores

    rows = []
    for slot, p in enumerate(positions):
        seen = slice(max(slot - sliding + 1, 0) if sliding else 0, slot + 1)
        query = q[:, :, slot : slot + 1]
        if o.get("log_n"):
            query = query * max(1, math.log(p + 1) / math.log(tiny.WINDOW))
        scores, added = _row(
            module, method, o, w, query, k[:, :, seen], p, positions[seen], scaling, cap
        )
        rows.append((scores.softmax(-1)[..., None] * (v[:, :, seen] + added)).sum(2))
    return torch.stack(rows, 1), None


AttentionInterface.register("encoding_oracle", _attend)


def run(twin, ids, method, options, weights, positions=None):
    """``twin`` is from ``oracle.twin``, so it does not rotate."""
    positions = list(positions or range(ids.shape[1]))
    twin.config._attn_implementation = "encoding_oracle"
    options = {"scale": 1} | options if "gemma" in twin.config.model_type else options
    x = _embedded(method, options, weights, twin.get_input_embeddings()(ids), ids, positions)
    given = (method, options, weights, positions)
    return twin(inputs_embeds=x, use_cache=False, oracle=given).logits
