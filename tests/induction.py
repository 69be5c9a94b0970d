"""A Llama with weights set by hand, whose one retrieval head is known.

Head 0 of layer 0 reads the token before. ``RETRIEVAL_HEAD`` looks for the place whose token before
is the present one, and copies the token there. The others write a little noise at most.
"""

import tiny
import torch
from torch.nn import functional

WINDOW, VOCABULARY, WIDTH, BASE = 256, 3000, 64, 1e8
RETRIEVAL_HEAD = (2, 1)
TOKEN, BEFORE, COPIED, ONE = slice(0, 32), slice(32, 64), slice(64, 96), 96
SLOW = [*range(16, 32), *range(48, 64)]


@torch.no_grad()
def model(recency=0.0):
    """With ``recency``, the retrieval head prefers near keys, and so forgets far ones."""
    built = tiny.model(
        vocab_size=VOCABULARY,
        hidden_size=100,
        num_hidden_layers=3,
        num_key_value_heads=4,
        head_dim=WIDTH,
        max_position_embeddings=WINDOW,
        rope_parameters={"rope_type": "default", "rope_theta": BASE},
    )
    for name, weight in built.named_parameters():
        if "layers.1.self_attn" not in name:
            weight.fill_(0.1 * ("norm" in name))
    built.model.layers[1].self_attn.o_proj.weight *= 0.01
    codes, eye = functional.normalize(torch.randn(VOCABULARY, 32)), torch.eye(32)
    built.model.embed_tokens.weight[:, TOKEN], built.model.embed_tokens.weight[:, ONE] = codes, 1
    built.lm_head.weight[:, COPIED] = 40 * codes

    first = built.model.layers[0].self_attn
    for pair in range(8):
        angle = torch.tensor(BASE ** (-pair / 32))
        first.q_proj.weight[[pair, pair + 32], ONE] = 500 * torch.stack((angle.cos(), -angle.sin()))
        first.k_proj.weight[pair, ONE] = 1
    first.v_proj.weight[:32, TOKEN], first.o_proj.weight[BEFORE, :32] = eye, 2**0.5 * eye

    layer, head = RETRIEVAL_HEAD
    second, start = built.model.layers[layer].self_attn, head * WIDTH
    slow, own = [start + n for n in SLOW], slice(start, start + 32)
    second.q_proj.weight[slow, TOKEN], second.k_proj.weight[slow, BEFORE] = 1200 * eye, eye
    second.q_proj.weight[start + 8, ONE], second.k_proj.weight[start + 8, ONE] = 1200 * recency, 1
    second.v_proj.weight[own, TOKEN], second.o_proj.weight[COPIED, own] = eye, 3**0.5 * eye
    return built
