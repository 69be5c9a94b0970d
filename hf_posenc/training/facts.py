"""Facts that differ only in a name and a value, in ever new wordings.

A model that meets only a few wordings learns those, and not the choice among look-alikes. So most
wordings and names are cut from the words of the training text. As in ``recall.py``, no wording is
shared with an evaluation, and no value has five digits.
"""

import random
import re
import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

NOUNS = (
    *("depot", "locker", "orchard", "vault", "convoy", "kiln", "hostel", "glacier", "tram"),
    *("quarry", "choir", "beacon", "vineyard", "clinic", "airfield", "bakery", "reservoir"),
    *("archive", "foundry", "meadow", "pier", "studio", "turbine", "canal"),
)
ATTRIBUTES = (
    *("permit", "serial", "badge", "licence", "docket", "token", "seal", "callsign", "tariff"),
    *("marker", "voucher", "reference", "stamp", "label", "signature", "rating"),
)
STATEMENTS = (
    "{noun} {name} has {attribute} {value}.",
    "For {noun} {name}, {attribute} equals {value}.",
    "{name} ({noun}) - {attribute}: {value}",
    "We gave {noun} {name} its {attribute}, namely {value}.",
    "Records list {noun} {name} under {attribute} {value}.",
    "{noun} = {name}; {attribute} = {value};",
    "{name}'s {attribute} reads {value}, according to staff.",
    "Inspectors at {noun} {name} wrote down {attribute} {value} yesterday.",
    "| {name} | {noun} | {attribute} | {value} |",
    "Since spring, {noun} {name} goes by {attribute} {value}.",
    "- {attribute}, {name} {noun}: {value}",
    "Whoever visits {name} {noun} must quote {attribute} {value} on arrival.",
    # In these the value comes first, so it cannot be found by what precedes it.
    "{attribute} {value} belongs to {noun} {name}.",
    "Someone filed {value} as {attribute} for {name} {noun}.",
)
QUESTIONS = (
    "Which {attribute} went to {noun} {name}?",
    "Look up {name} {noun} again.",
    "Remind me about {noun} {name}.",
    "Q: {name} {noun}, {attribute} please? A:",
    "Can anyone recall {name}'s {attribute}?",
    "Checking {name} once more:",
)
NAMES = """
    Aberdeen Accra Adelaide Aleppo Almaty Antwerp Arequipa Asmara Auckland Bamako Basel Belfast
    Bergen Bilbao Bogota Bologna Bremen Brisbane Bristol Busan Cadiz Cairo Calgary Cardiff Chennai
    Cologne Cordoba Cork Cusco Dakar Dallas Denver Dresden Dublin Dundee Durban Fresno Gdansk Geneva
    Genoa Ghent Granada Graz Halifax Hanoi Harare Havana Helsinki Hobart Houston Izmir Jaipur
    Kampala Kazan Kigali Kobe Krakow Kyoto Lagos Lahore Leeds Leipzig Lille Lima Lisbon Lusaka Lyon
    Madras Malaga Manila Maputo Memphis Mombasa Munich Muscat Nagoya Nairobi Nantes Naples Odessa
    Omaha Osaka Oslo Ottawa Padua Palermo Perth Porto Prague Quebec Quito Rabat Riga Rosario Salem
    Salzburg Sapporo Seattle Seville Siena Sofia Tallinn Tampa Tangier Tbilisi Toledo Trieste Tucson
    Tunis Turin Uppsala Utrecht Valencia Verona Vienna Vilnius Warsaw Windhoek Yerevan Zagreb Zurich
""".split()  # noqa: SIM905
_QUALIFIERS = ("North", "South", "East", "West", "Old", "New", "Upper", "Lower", "Central")
_COLOURS = ("amber", "coral", "crimson", "ivory", "jade", "olive", "scarlet", "teal", "violet")
_ANIMALS = ("badger", "falcon", "gecko", "heron", "lynx", "otter", "panda", "raven", "walrus")
_MOST_KINDS = 4
_FACTS_OF_A_KIND = 10
"""There are few enough kinds that each has at least so many facts."""
_SHARE_FROM_THE_TEXT = 0.6
"""The share of the kinds whose wording is cut from the text."""
_WORD = re.compile(r"[^\W\d_]{1,12}")
"""The limit on the letters splits text that is written without spaces."""


@dataclass(frozen=True)
class Fact:
    """``fields`` fill in ``wording``. A fact has a line of its own, or stands amid the text."""

    wording: str
    fields: dict[str, str]
    has_own_line: bool

    def statement(self) -> str:
        text = _capitalized(self.wording.format(**self.fields))
        return f"\n{text}\n" if self.has_own_line else f" {text}"

    def question(self, rng: random.Random) -> str:
        """Return text that the value continues. One of ``STATEMENTS`` may be asked as another."""
        cue = _cue(self.wording)
        lines = []
        if self.wording in STATEMENTS:
            if "{name}" not in cue or rng.random() < 0.5:
                cue = rng.choice([other for other in map(_cue, STATEMENTS) if "{name}" in other])
            if rng.random() < 0.25:
                lines.append(rng.choice(QUESTIONS))
        return "".join(f"\n{_capitalized(line.format(**self.fields))}" for line in [*lines, cue])


def look_alike_facts(count: int, text: str, rng: random.Random) -> list[Fact]:
    """Return facts of a few kinds, with words from ``text``. No two have the same name."""
    words = _WORD.findall(text.lower()) or NOUNS
    kinds = rng.randint(1, min(max(count // _FACTS_OF_A_KIND, 1), _MOST_KINDS))
    has_own_line = rng.random() < 1 / 3
    found, used = [], set()
    for kind in range(kinds):
        from_text = rng.random() < _SHARE_FROM_THE_TEXT
        wording = _wording_from(words, rng) if from_text else rng.choice(STATEMENTS)
        shared = {"noun": rng.choice(NOUNS), "attribute": rng.choice(ATTRIBUTES)}
        names, value = _names(words, rng), rng.choice(_VALUES)
        for _ in range(kind, count, kinds):
            name = next(name for name in names if name not in used)
            used.add(name)
            found.append(Fact(wording, shared | {"name": name, "value": value(rng)}, has_own_line))
    return rng.sample(found, count)


def _wording_from(words: Sequence[str], rng: random.Random) -> str:
    """Return a wording whose words before and after the name are two short runs of ``words``."""

    def run(least: int, most: int) -> Sequence[str]:
        start = rng.randrange(len(words))
        return words[start : start + rng.randint(least, most)]

    link = rng.choice(["", "", "", ":", " =", " was", " has"])
    return " ".join([*run(1, 5), "{name}", *run(0, 3)]) + link + " {value}" + rng.choice("..;")


def _names(words: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Yield names of one style, and when those run out, random letters. A name may recur."""
    style = rng.randrange(7)
    cities = rng.sample(NAMES, len(NAMES))
    long_words = sorted({word for word in words if len(word) > 3})
    rng.shuffle(long_words)
    if style == 0:
        yield from cities
    elif style == 1:
        # Names that share a word are the hardest to tell apart.
        yield from (f"{word} {city}" for city in cities for word in rng.sample(_QUALIFIERS, 3))
    elif style == 2:
        yield from (f"{rng.choice(string.ascii_uppercase)}-{_digits(rng, 2)}" for _ in cities)
    elif style == 3:
        yield from (word.title() for word in long_words)
    elif style in (4, 5):
        # A name that the model has never seen takes several tokens.
        for word in long_words:
            yield (word[: rng.randint(2, 4)] + rng.choice(long_words)[-rng.randint(2, 4) :]).title()
    while True:
        yield "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 7))).title()


def _cue(wording: str) -> str:
    return wording.partition(" {value}")[0]


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def _digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices(string.digits, k=count))


_VALUES: tuple[Callable[[random.Random], str], ...] = (
    lambda rng: _digits(rng, rng.choice([3, 4])),
    lambda rng: _digits(rng, 6),
    lambda rng: _digits(rng, rng.choice([4, 7])),
    lambda rng: f"{_digits(rng, 2)}.{_digits(rng, 2)}",
    lambda rng: "".join(rng.choices(string.ascii_uppercase, k=rng.randint(3, 5))),
    lambda rng: f"{rng.choice(string.ascii_uppercase)}{_digits(rng, 3)}",
    lambda rng: f"{rng.choice(_COLOURS)} {rng.choice(_ANIMALS)} {_digits(rng, 1)}",
)
