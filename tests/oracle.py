"""Each method as its paper states it: dense, in float64, and with none of the plugin's code.

A method is a function of the query's position p and the key's position j. It returns the distance
that the pair sees, the frequencies, and the factor on the rotated part of the score.
"""

import copy
import math

import numpy as np
import tiny
import torch
from transformers import AttentionInterface


def frequencies(method, theta, base, window, s, **o):
    """Return a static method's frequencies, and its attention factor on cos and sin."""
    d = 2 * len(theta)
    i = np.arange(d // 2)
    if method == "linear":
        return theta / s, 1
    if method == "ntk":
        return (base * s ** (d / (d - 2))) ** (-2 * i / d), 1
    if method == "longrope":
        usual = math.sqrt(1 + math.log(s) / math.log(window))
        return theta / np.array(o["long_factor"]), o.get("attention_factor", usual)
    if method == "yarn":
        low, high = (
            d * math.log(window / (2 * math.pi * turns)) / (2 * math.log(base))
            for turns in (o.get("beta_fast", 32), o.get("beta_slow", 1))
        )
        if o.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, d - 1)
        gamma = 1 - np.clip((i - low) / (high - low), 0, 1)
        return gamma * theta + (1 - gamma) * theta / s, o.get(
            "attention_factor", 1 + 0.1 * math.log(s)
        )
    alpha = o.get("alpha", o.get("low_freq_factor", 1))
    beta = o.get("beta", 32) if method == "ntk-by-parts" else o.get("high_freq_factor", 4)
    gamma = np.clip((window * theta / (2 * math.pi) - alpha) / (beta - alpha), 0, 1)
    return gamma * theta + (1 - gamma) * theta / s, 1


def _distance(method, p, j, window, f, o):
    if method == "dca":
        chunk = o["chunk_size"]
        back = p // chunk - j // chunk
        query = [p % chunk, min(chunk + p % chunk, window - 1), window - 1][min(back, 2)]
        return query - j % chunk
    near = o["neighbors"]
    if p - j < near:
        return p - j
    if method == "rerope":
        return near + (p - j - near) / o.get("leak", math.inf)
    bands = [*o.get("band_group_sizes", ()), o["group_size"]]
    band = min(math.floor(math.log2(p / window)), math.ceil(math.log2(f)) - 1)
    group = bands[min(band, len(bands) - 1)]
    nearest = dict(enumerate(o.get("band_far_distances", ()))).get(band, near)
    return p // group + nearest - near / group - j // group


def _row(method, p, keys, theta, base, window, f, o):
    """Return the angles ``[keys, d/2]`` from one query to its keys, and the attention factor."""
    if method in ("self-extend", "rerope", "dca"):
        far = [p - j if p < window else _distance(method, p, j, window, f, o) for j in keys]
        return np.outer(far, theta), 1
    if not method.startswith("dynamic-"):
        table, attention_factor = frequencies(method, theta, base, window, f, **o)
    elif p < window:
        table, attention_factor = theta / np.array(o.get("short_factor", 1)), 1
    else:
        s = min(2 ** (math.floor(math.log2(p / window)) + 1), f)
        if method == "dynamic-ntk":
            s = f * s - (f - 1)
        if method == "dynamic-longrope":
            o = {"long_factor": 1 + (np.array(o["long_factor"]) - 1) * (s - 1) / (f - 1)}
        table, attention_factor = frequencies(
            method.removeprefix("dynamic-"), theta, base, window, s, **o
        )

    def angle(x):
        return x * (theta if x < o.get("start_tokens", 0) else table)

    return np.array([angle(p) - angle(j) for j in keys]), attention_factor


class _NoRotation(torch.nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.stock = stock

    def forward(self, *args, **keywords):
        cos, sin = self.stock(*args, **keywords)
        return torch.ones_like(cos), torch.zeros_like(sin)


def _by_head(scores, plain, theta, scaling, p, j, layer, kv_heads, o, softcap):
    """Turn Self-Extend's scores ``[B, H, S]`` into those of retrieval and streaming heads."""

    def cap(x):
        return softcap * torch.tanh(x / softcap) if softcap else x

    near, local, sinks = o["neighbors"], o.get("local_window", 0), o["sink_tokens"]
    far = torch.tensor((p - j >= near) & (j >= sinks))
    n = max(p - near - sinks + 1, near)
    streams = p >= o.get("streaming_start", 0)
    t = (math.log(near) / math.log(n)) ** (o.get("far_temperature", 0) * streams)
    sharp = cap(scores / t).masked_fill(~far, -1e9)
    penalty = o.get("far_penalty", 0) * streams
    mass = t * sharp.logsumexp(-1, keepdim=True) - penalty * math.log(n / near)
    retrieval = torch.where(far, sharp.log_softmax(-1) + mass, cap(scores))
    distance = np.where(p - j < local, p - j, sinks + local - 1 - j)
    rotated = (plain[0] * torch.tensor(np.exp(1j * np.outer(distance, theta)))).real.sum(-1)
    hidden = torch.tensor((p - j >= local) & (j >= sinks))
    streaming = cap((rotated + plain[1]) * scaling).masked_fill(hidden, -math.inf)
    heads, groups = o.get("retrieval_heads") if streams else None, scores.shape[1] // kv_heads
    chosen = [heads is None or (layer, h // groups) in heads for h in range(scores.shape[1])]
    return torch.where(torch.tensor(chosen)[:, None], retrieval, streaming)


def _attend(module, q, k, v, mask, scaling, softcap=None, oracle=None, **_):
    method, factor, options, positions = oracle
    config, layer, window = module.config, module.layer_idx, tiny.WINDOW
    kind = (getattr(config, "layer_types", None) or [None] * (layer + 1))[layer]
    sliding = None if kind == "full_attention" else getattr(config, "sliding_window", None)
    own = config.rope_parameters.get(kind, config.rope_parameters)
    base, d = own["rope_theta"], int(q.shape[-1] * own.get("partial_rotary_factor", 1))
    theta = base ** (-np.arange(0, d, 2) / d) * getattr(module, "use_rope", 1)
    static = method in ("linear", "ntk", "ntk-by-parts", "yarn", "llama3", "longrope")
    local = sliding and sliding <= window and (kind in config.rope_parameters or not static)
    if local or not theta.any():
        method, factor, options = "linear", 1, {}
    kv_heads = k.shape[1]
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))

    def paired(x):
        if config.model_type in tiny.INTERLEAVED:
            return torch.complex(x[..., 0:d:2], x[..., 1:d:2])
        return torch.complex(x[..., : d // 2], x[..., d // 2 : d])

    rows = []
    for slot, p in enumerate(positions):
        seen = slice(max(slot - sliding + 1, 0) if sliding else 0, slot + 1)
        angles, m = _row(method, p, positions[seen], theta, base, window, factor, options)
        query, keys = q[:, :, slot : slot + 1], k[:, :, seen]
        rotated = paired(query) * paired(keys).conj() * torch.tensor(np.exp(1j * angles))
        scores = (m * m * rotated.real.sum(-1) + (query[..., d:] * keys[..., d:]).sum(-1)) * scaling
        if "sink_tokens" in options and p >= window:
            plain = paired(query) * paired(keys).conj(), (query[..., d:] * keys[..., d:]).sum(-1)
            parts = scores, plain, theta, scaling, p, np.array(positions[seen]), layer
            weights = _by_head(*parts, kv_heads, options, softcap).softmax(-1)
            rows.append((weights[..., None] * v[:, :, seen]).sum(2))
            continue
        if options.get("log_n"):
            scores = scores * max(1, math.log(p + 1) / math.log(window))
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        rows.append((scores.softmax(-1)[..., None] * v[:, :, seen]).sum(2))
    return torch.stack(rows, 1), None


AttentionInterface.register("oracle", _attend)


def twin(stock):
    """Return a float64 copy of an unpatched model that attends through the reference."""
    model = copy.deepcopy(stock).double()
    model.base_model.rotary_emb = _NoRotation(model.base_model.rotary_emb)
    model.config._attn_implementation = "oracle"
    return model


def run(twin, ids, method, factor, positions=None, **options):
    positions = list(positions or range(ids.shape[1]))
    return twin(ids, use_cache=False, oracle=(method, factor, options, positions)).logits


@torch.no_grad()
def logits(stock, ids, method, factor, **options):
    return run(twin(stock), ids, method, factor, **options)
