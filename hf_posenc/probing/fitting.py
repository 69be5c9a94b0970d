"""Choose a model's retrieval heads, and the distances at which they see far keys.

The probe is seeded, and needs no data and no tokenizer. Its measure is the loss of an answer: the
cross-entropy of a fact's value, in nats, when the model is asked for it. It takes five steps.

1. The model writes some prose. Up to 32 sets of three look-alike facts go into it, at positions
   that are spread over the target (see ``haystack.py``).
2. The key/value heads are ranked by their attention to the right fact.
3. Of the five ranges in ``DISTANCES``, the one with the lowest loss is taken.
4. The smallest share of heads that keeps the best recall is taken, with a margin.
5. ``WIDE_DISTANCES`` takes the place of the range of step 3, unless recall suffers too much.
"""

import functools
from collections.abc import Callable

from tqdm.auto import tqdm
from transformers import PreTrainedModel

from hf_posenc.errors import InputError
from hf_posenc.hf.modes import evaluating, trial_run
from hf_posenc.patching.rotary_info import find_decoder
from hf_posenc.patching.trials import trying
from hf_posenc.patching.weightless import has_no_weights
from hf_posenc.probing.recall import LONGEST_PROBE, Head, RecallProbe
from hf_posenc.schemes.auto import USUAL_DISTANCES, WIDE_DISTANCES
from hf_posenc.schemes.rope import Rope
from hf_posenc.schemes.self_extend import ALL, Distances, RetrievalHeads, SelfExtend

DISTANCES = ((1 / 2, 3 / 4), (1 / 4, 1 / 2), (1 / 8, 5 / 8), (1 / 8, 1 / 4), (1 / 16, 1 / 8))
"""The ranges that are tried for far keys: their nearest and farthest share of the window."""
RANKING_DISTANCES = (USUAL_DISTANCES, (1 / 16, 1 / 8))
"""Heads are ranked under both of these, as a model may recall only at short distances."""
FEWER_NEIGHBORS_MARGIN = 2.0
"""A range that starts before 1/4 of the window must win by so many nats.

It leaves fewer near keys at their true distances, which raises perplexity. The probe's short text
also overrates such a range, as few far keys crowd into it.
"""
USUAL_SHARE = 0.2
"""The share of the key/value heads with which the ranges are compared."""
SHARES = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1)
"""The shares of the key/value heads that are then tried."""
TOLERANCE = 0.4
"""A share of heads whose loss is within so many nats of another's recalls as well as that."""
SHORT_TARGET_SHARE = 5
"""Over the square of the factor, this is a share of heads that costs little at a short target.

Tasks on the whole text may need more heads than the probe's questions do. So the margin goes up to
all heads at a factor of 2, and to 30% at 4.
"""
WIDE_TOLERANCE = 2.0
"""How many nats above the loss inside the window the wide range, from 1/4 to 3/4, may be.

The wide range is refused only if it passes this, and is also worse than the range of step 3. A
narrow range tells look-alikes apart better. But it loses a lone fact in a long filler, which the
probe's short text cannot show.
"""
POOR_RECALL = 3.0
"""``patch`` warns if the loss is so many nats above that inside the window.

It also warns if far keys do not halve the loss that the model has without them.
"""
LEAST_COPY_ACCURACY = 0.5
"""A model that copies less of a repeated text, as random weights do, shows no retrieval heads."""
Fitted = tuple[SelfExtend, str | None]
"""A scheme with the probe's choices filled in, and a warning if one is due."""


def fit(model: PreTrainedModel, scheme: SelfExtend, rope: Rope) -> Fitted:
    """Fill in what a scheme leaves to the probe. The model and the random state are left alone.

    Args:
        model: The model, patched or not.
        scheme: A resolved scheme that ``needs_probe``.
        rope: The model's rotary embedding, with the scheme's window.

    Returns:
        The scheme, whose ``origin`` says what the probe found, and a warning if one is due.
    """
    decoder = find_decoder(model)
    if has_no_weights(decoder):
        return _all_heads(scheme, rope, "no weights are loaded to probe for retrieval heads"), None
    has_head = hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is not None
    if not has_head:
        if scheme.retrieval_heads is not None:
            raise InputError(
                f"retrieval_heads={scheme.retrieval_heads} needs a language modeling head to rank "
                f"the heads, and {type(model).__name__} has none. Leave it out, and every head "
                "sees far keys, or give the (layer, head) pairs that auto finds in its base model."
            )
        return _all_heads(scheme, rope, "the probe needs a language modeling head"), None
    bar = tqdm(desc="Probing for retrieval heads", unit="pass", delay=1, mininterval=3, leave=False)
    # Under a short target, the probe's text and the gap in it may end past that target.
    longest = max(scheme.target_length, 2 * rope.window, 2 * LONGEST_PROBE)
    # An error, such as running out of memory, is passed on: another scheme would be no answer.
    with bar, evaluating(model), trial_run(decoder), trying(model, rope.window, longest) as router:
        probe = RecallProbe(model, router, rope.window, bar.update)
        return _fit(probe, scheme, rope)


def _all_heads(scheme: SelfExtend, rope: Rope, cause: str) -> SelfExtend:
    """Return the scheme for a model whose heads cannot be ranked, with the cause in ``origin``."""
    return scheme.with_all_heads(rope).with_note(f"every head sees far keys, as {cause}")


def _fit(probe: RecallProbe, scheme: SelfExtend, rope: Rope) -> Fitted:
    """Take the five steps. Whatever the user has chosen stays, and its step is left out."""
    share = scheme.retrieval_heads if isinstance(scheme.retrieval_heads, float) else None
    if not probe.heads:
        return _all_heads(scheme, rope, "no layer with a rotary embedding sees that far"), None
    accuracy = probe.copy_accuracy()
    can_copy = accuracy >= LEAST_COPY_ACCURACY
    if share is None and not can_copy:
        cause = f"the model shows no retrieval heads: it copies {accuracy:.0%} of a repeated text"
        return _all_heads(scheme, rope, cause), None

    # Steps 1 and 2: the text, and the ranking.
    probe.write()
    in_window = probe.loss_in_window()
    # The text is read with one group size, as it was when the thresholds above were set. Under a
    # size for each band, the same thresholds choose too many heads and too narrow a range.
    unbanded = functools.partial(scheme.with_heads, ALL, rope, bands=False)
    probe.read(unbanded(USUAL_DISTANCES))
    ranking = probe.ranking(map(unbanded, RANKING_DISTANCES))
    loss_under = functools.cache(probe.loss)

    def candidate(share: float, distances: Distances) -> SelfExtend:
        return scheme.with_heads(_best(ranking, share), rope, distances)

    def loss_of_range(distances: Distances) -> float:
        loss = loss_under(candidate(share or USUAL_SHARE, distances))
        has_fewer_neighbors = distances[0] < USUAL_DISTANCES[0]
        return loss + FEWER_NEIGHBORS_MARGIN if has_fewer_neighbors else loss

    def loss_of_share(share: float) -> float:
        return loss_under(candidate(share, distances))

    # Steps 3 and 4: the range, and the share of heads.
    chooses_range = can_copy and scheme.neighbors is None
    distances = min(DISTANCES, key=loss_of_range) if chooses_range else USUAL_DISTANCES
    if share is None:
        share = share_with_margin(loss_of_share, scheme.scaling_factor)
    chosen = candidate(share, distances)

    # Step 5: the wide range.
    if chooses_range:
        wide = candidate(share, WIDE_DISTANCES)
        acceptable = max(loss_under(chosen), in_window + WIDE_TOLERANCE)
        if loss_under(wide) <= acceptable:
            chosen = wide

    at_target, without_far_keys = loss_under(chosen), loss_of_share(0)
    figures = (
        f"the loss of an answer is {at_target:.1f} at {scheme.target_length} tokens, "
        f"{in_window:.1f} inside the window, and {without_far_keys:.1f} with no far keys"
    )
    count = _count(ranking, share)
    note = f"{count} of {len(ranking)} key/value heads see far keys; in the probe {figures}"
    chosen = chosen.with_note(note)
    recalls_well = at_target < min(in_window + POOR_RECALL, without_far_keys / 2)
    if can_copy and not recalls_well:
        advice = "Perplexity hides that, so check retrieval with `hf-posenc eval`."
        return chosen, f"This model recalls far facts poorly: in the probe {figures}. {advice}"
    return chosen, None


def _count(ranking: list[Head], share: float) -> int:
    """Return how many heads make a share of a ranking: at least one, unless the share is 0."""
    if share == 0:
        return 0
    return max(round(share * len(ranking)), 1)


def _best(ranking: list[Head], share: float) -> RetrievalHeads:
    """Return the top share of a ranking, as a value for ``retrieval_heads``."""
    return ALL if share == 1 else tuple(ranking[: _count(ranking, share)])


def share_with_margin(loss_of: Callable[[float], float], factor: float) -> float:
    """Return the smallest share of heads that keeps the best recall, plus a margin.

    The margin is one step more in ``SHARES``, or for a short target what ``SHORT_TARGET_SHARE``
    allows. It is added only as far as it costs no recall.

    Args:
        loss_of: Returns the loss of an answer when a share of the heads sees far keys.
        factor: The target length over the window.
    """
    losses = {share: loss_of(share) for share in SHARES}

    def is_worse(share: float, than: float) -> bool:
        return losses[share] > than + TOLERANCE

    best_loss = min(losses.values())
    smallest = next(share for share in SHARES if not is_worse(share, best_loss))
    # The one step never leads to all heads, under which no cache would be smaller.
    next_index = min(SHARES.index(smallest) + 1, len(SHARES) - 2)
    largest = max(smallest, SHARES[next_index], SHORT_TARGET_SHARE / factor**2)
    allowed = [share for share in SHARES if smallest <= share <= largest]
    return max(share for share in allowed if not is_worse(share, losses[smallest]))
