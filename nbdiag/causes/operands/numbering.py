"""What the values of ids and labels alike show of their numbering."""

from nbdiag.causes.operands.bad_operand import Observed, Situation
from nbdiag.model.scene import CAST_NAN
from nbdiag.model.text import Text, tr

DROP_OR_FILL = tr("Drop those rows, or fill them in, where the data is prepared.")
_ENOUGH = 4  # values seen for each class, before a class that did not occur in a batch counts as unused


def cast_nan(seen: Observed) -> Situation | None:
    if seen.bad.value != CAST_NAN:
        return None
    why = tr("That number is what a missing value (NaN) becomes when it is converted to an integer.")
    return Situation("missing-value", why, (DROP_OR_FILL,))


def shifted(seen: Observed, enlarge: Text) -> Situation | None:
    """Values that would fit if they began at 0. One batch can only hint at that, and only for a start at 1."""
    lowest, highest = int(seen.spread.lowest), seen.spread.highest
    if lowest <= 0:
        return None
    # A few scattered values fit under some shift by chance.
    fills_the_range = highest - lowest == seen.limit - 1 or (lowest == 1 and highest == seen.limit)
    if seen.saw_all_data and fills_the_range:
        why = tr("They start at {lowest}, not at 0.", lowest=lowest)
        advice = tr(
            "If nothing else relies on these numbers, subtract {lowest} from them, in every split.", lowest=lowest
        )
        return Situation("starts-at-one" if lowest == 1 else "shifted", why, (advice, enlarge))
    if not seen.saw_all_data and highest == seen.limit:
        why = tr("The largest is one too high, as happens when numbering starts at 1.")
        advice = tr("If 0 never occurs, subtract 1 from all of them.")
        return Situation("one-too-high", why, (advice, enlarge))
    return None


def raw_codes(seen: Observed) -> Situation | None:
    """Raw codes, where the size was taken from the number of different ones."""
    spread = seen.spread
    if not seen.saw_all_data or spread.lowest < 0 or spread.distinct > seen.limit:
        return None
    has_gaps = spread.highest - spread.lowest >= spread.distinct
    if not has_gaps or (spread.distinct < seen.limit and len(spread.offenders) < 3):
        return None
    why = tr("But only {count} different ones occur: they are raw codes with gaps.", count=spread.distinct)
    return Situation("raw-codes", why, (tr("Number them from 0 without gaps, with one mapping for every split."),))


def leaves_most_unused(seen: Observed) -> bool:
    """Whether a size that fits the largest value would be mostly unused, which no right data makes it."""
    spread, size = seen.spread, seen.spread.highest + 1
    saw_enough = seen.saw_all_data or spread.count >= _ENOUGH * size
    return saw_enough and 2 * max(spread.distinct, seen.limit) < size
