"""The five verdicts on a diagnosis's fixes. `tests/acceptance/README.md` says what each means."""

VERDICTS = "right", "offered", "missed", "misled", "wrong"


def verdict_on(fixes, trouble_with):
    """The verdict, the first fix that gives a right notebook, and what is wrong with those before it.

    `trouble_with` follows a fix and says what is wrong with the result, if anything. It is slow, so it is not asked
    about a choice that comes after a right one.
    """
    right, troubles, is_wrong = None, [], False
    for number, fix in enumerate(fixes[:3], 1):
        is_choice = fix["applicability"] == "choice"
        if not fix["edits"] or (right and is_choice):
            continue
        if trouble := trouble_with(fix):
            troubles.append(f"fix {number} ({fix['applicability']}): {trouble}")
            is_wrong |= not is_choice
        else:
            right = right or fix
    if is_wrong:
        return "wrong", right, troubles
    if right is None:
        return "misled" if troubles else "missed", None, troubles
    return "right" if right is fixes[0] else "offered", right, troubles
