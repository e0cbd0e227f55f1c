"""The translation demo's corpus: generated German and English sentences about counting things.

German says the units before the tens, and holds a past participle back until the end of its clause. So a translator
must wait for two words at some numbers, and for the whole clause after "hat".
"""

import random

SPLITS = {"train": slice(1000, 21000), "val": slice(0, 500), "test": slice(500, 1000)}


def _table(german: str, english: str) -> list[tuple[str, str]]:
    return list(zip(german.split(), english.split(), strict=True))


_NAMES = ["Anna", "Emil", "Ida", "Jonas", "Lena", "Otto"]
_UNITS = _table("zwei drei vier fünf sechs sieben acht neun", "two three four five six seven eight nine")
_TENS = _table(
    "zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig",
    "twenty thirty forty fifty sixty seventy eighty ninety",
)
_COLOURS = _table("rote blaue grüne gelbe", "red blue green yellow")
_THINGS = _table("Äpfel Bücher Stühle Hüte Tassen Boote", "apples books chairs hats cups boats")
_PLACES = _table("Markt Hafen Bahnhof Fluss", "market harbour station river")
_PRESENT = _table("kauft zählt sucht findet malt", "buys counts seeks finds paints")
_PAST = _table("gekauft gezählt gesucht gefunden gemalt", "bought counted sought found painted")


def demo_pairs(split: str) -> list[tuple[str, str]]:
    """The same on every call. No sentence is in two splits."""
    rng = random.Random(0)
    pairs: dict[tuple[str, str], None] = {}
    while len(pairs) < SPLITS[split].stop:
        pairs[_sentence(rng)] = None
    return list(pairs)[SPLITS[split]]


def _sentence(rng: random.Random) -> tuple[str, str]:
    name = rng.choice(_NAMES)
    rest = [*_number(rng), rng.choice(_COLOURS), rng.choice(_THINGS)]
    if rng.random() < 0.5:
        rest += [("am", "at the"), rng.choice(_PLACES)]
    if rng.random() < 0.7:
        parts = [(name, name), rng.choice(_PRESENT), *rest]
    else:
        participle, past = rng.choice(_PAST)
        parts = [(name, name), ("hat", past), *rest, (participle, "")]
    german, english = (" ".join(filter(None, side)) + "." for side in zip(*parts, strict=True))
    return german, english


def _number(rng: random.Random) -> list[tuple[str, str]]:
    hundreds = [rng.choice(_UNITS), ("hundert", "hundred")] * (rng.random() < 0.6)
    unit, tens = rng.choice(_UNITS), rng.choice(_TENS)
    both = (f"{unit[0]} und {tens[0]}", f"{tens[1]} {unit[1]}")
    return [*hundreds, rng.choice([unit, tens, both, both])]
