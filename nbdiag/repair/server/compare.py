"""Whether a trial gave the reference's numbers. Nothing else makes an edit safe."""

from nbdiag.model.repair import ReplayResult, TensorDigest

# Both replays run the same kernels on one card, so they differ by the order of atomic sums, about 1e-6 of the norm.
TOLERANCE = 1e-4
_FEWEST_AFTER = 3  # digests beyond the error that a trial which was cut has to be compared on


def are_equal(one: TensorDigest, other: TensorDigest) -> bool:
    if one[:1] != other[:1]:
        return False
    allowed = TOLERANCE * max(one[1:2] + other[1:2], default=0)
    return all(abs(mine - theirs) <= allowed for mine, theirs in zip(one, other, strict=True))


def can_be_compared(trial: ReplayResult) -> bool:
    """A replay that passed over steps, or ran on the CPU in place of the GPU, does not have the user's numbers."""
    return trial.went_well and not (trial.passed_over or trial.untrained or trial.on_cpu or trial.measured.flaws)


def gives_same_numbers(reference: ReplayResult, trial: ReplayResult, failed_at: int) -> bool:
    """`failed_at` is how many digests came before the last error that the edit mends."""
    if not (can_be_compared(reference) and can_be_compared(trial)):
        return False
    theirs, mine = reference.measured, trial.measured
    pairs = list(zip(theirs.digests, mine.digests, strict=False))
    if reference.ending == trial.ending == "finished":
        if len(theirs.digests) != len(mine.digests) or len(pairs) < failed_at:
            return False
        pairs += [(digest, mine.variables.get(name, ())) for name, digest in theirs.variables.items()]
    elif len(pairs) < failed_at + _FEWEST_AFTER:
        return False
    return bool(pairs) and all(are_equal(one, other) for one, other in pairs)
