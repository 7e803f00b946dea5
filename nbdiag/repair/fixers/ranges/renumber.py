"""The data is numbered otherwise. Number it from 0, at the earliest place that changes nothing else."""

import ast
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbdiag.model.text import tr
from nbdiag.repair.fixers.fixer import Candidate, fixer
from nbdiag.repair.fixers.numbers import plus, shifted
from nbdiag.repair.fork.bad_data import BadData, TaintedExpr, bad_data
from nbdiag.repair.fork.readers import by_value, readers
from nbdiag.repair.fork.run import ObservedRun, keyword, operands
from nbdiag.usercode import edits
from nbdiag.usercode.edits import Replacement

_MOST_WRITTEN_OUT = 12
_ARRAYS = ("Tensor", "ndarray", "Series", "list")
Way = tuple[ast.expr, list[Replacement]]  # the place, and the changes


@dataclass(frozen=True)
class Numbering:
    """Each of the sorted `values` becomes its position. With a `step`, they are evenly spaced."""

    values: Sequence[int]
    step: int | None = None

    @property
    def is_by_data(self) -> bool:
        """Whether the code numbers whatever it is given, so that it is right only for all the data at once."""
        return self.step is None and len(self.values) > _MOST_WRITTEN_OUT

    def position(self, value: int) -> int:
        return (value - self.values[0]) // self.step if self.step else self.values.index(value)

    def of(self, text: str, kind: str, run: ObservedRun, at: ast.AST) -> str | None:
        """The code that renumbers `text`, which is fit to stand before a dot. `kind` is the name of its type."""
        if kind == "list":
            each = self.of("value", "int", run, at)
            return each and f"[{each} for value in {text}]"
        if self.step is not None:
            from_zero = plus(text, -self.values[0])
            return from_zero if self.step == 1 else f"{f'({from_zero})' if self.values[0] else text} // {self.step}"
        numpy, torch, values = run.spelling("numpy", at), run.spelling("torch", at), list(self.values)
        if self.is_by_data:
            return {
                "Series": f'{text}.rank(method="dense").astype(int) - 1',
                "ndarray": numpy and f"{numpy}.unique({text}, return_inverse=True)[1]",
                "Tensor": f"{text}.unique(return_inverse=True)[1]",
            }.get(kind)
        return {
            "Series": f"{text}.map({ {value: position for position, value in enumerate(values)} })",
            "ndarray": numpy and f"{numpy}.searchsorted({values}, {text})",
            "Tensor": torch and f"{torch}.bucketize({text}, {torch}.tensor({values}))",
        }.get(kind, f"{values}.index({text})")


@dataclass(frozen=True)
class Scaling(Numbering):
    """Pixels from 0 to 255 become numbers from 0 to 1."""

    step: int | None = 255

    def of(self, text: str, kind: str, run: ObservedRun, at: ast.AST) -> str | None:
        return f"{text} / 255" if kind in ("Tensor", "ndarray") else None


@fixer("range", "values", rank=30, given=bad_data)
def renumber(data: BadData) -> Iterator[Candidate]:
    values, limit = data.values, data.limit
    span = values[-1] - values[0] + 1
    if data.is_label:
        applies = 1 < len(values) <= limit or (span == len(values) and values[0] != 0) or 1 < span <= limit
    elif data.run.fed.bad_table is not None:  # A few words of a large vocabulary are numbered rightly.
        applies = len(values) == limit or (len(values) < limit and values[-1] >= 2 * limit) or span == limit
    else:
        return
    if not applies:
        return
    step = 1 if span <= limit else math.gcd(*(value - values[0] for value in values))
    numbering = Numbering(values, step if span == len(values) or (span - 1) // step < limit else None)
    if data.is_label:
        advice = tr("If the labels should count from 0, renumber them.")
        is_likely = limit in (len(values), span) and not any(_relies_on_numbers(data, one) for one in readers(data.run))
    else:
        advice, is_likely = tr("If the ids should count from 0, renumber them."), values[-1] >= 2 * limit
    for site, changes in _ways(data, numbering):
        yield Candidate(advice, site, changes, data.findings(site), is_likely)


@fixer("range", rank=35, given=bad_data)
def renumber_at_the_loss(data: BadData) -> Iterator[Candidate]:
    """Other code goes on reading the labels by their own numbers, as `argmax(1) + 1` shows that it expects to."""
    run, loss, start = data.run, data.run.failing, data.values[0]
    is_shifted = data.bad.kind == "label" and start != 0 and data.values[-1] - start < data.limit
    shifts = [one for one in readers(run) if isinstance(one, ast.BinOp) and run.value(one.right) == abs(start)]
    if not (is_shifted and shifts and isinstance(loss, ast.Call)):
        return
    calls = (node for node in run.code_in_use if isinstance(node, ast.Call) and len(node.args) > 1)
    labels = [call.args[1] for call in calls if run.source(call.func) == run.source(loss.func)]
    changes = [edits.replace(run.document(node), node, shifted(run, node, -start)) for node in labels]
    advice = tr("If the rest of your code relies on the labels' numbers, shift them only where the loss takes them.")
    yield Candidate(advice, data.origin, changes, data.findings(), likely=True)


@fixer("range", rank=12, given=bad_data)
def renumber_one_split(data: BadData) -> Iterator[Candidate]:
    """One source has as many classes as fit and begins elsewhere, and is fed beside one that begins at 0."""
    run, others = data.run, counted_from_zero(data)
    own = sorted({value for root in data.roots for value in root.column.counts})
    if not others:
        return
    shared = set(run.flow.upstream(others, lambda node: not run.of(node).needs_grad))
    sites = [one for one in data.tainted if one.node not in shared and own == sorted(one.column.counts)]
    advice = tr("If these are the same classes as in your other labels, number them from 0 too.")
    # A column of a table is the last choice, since the table may be a view of one that is shared.
    for site in sorted(sites, key=lambda one: (bool(one.key), run.of(one.node).first)):
        if change := _change(run, site, Numbering(own, 1)):
            yield Candidate(advice, site.node, [change], data.findings(site.node), likely=True)


@fixer("range", rank=31, given=bad_data)
def rows_from_zero(data: BadData) -> Iterator[Candidate]:
    """Row numbers that count from 1. Rows of data cannot be added, and only the user knows what other ids stand for."""
    run, limit = data.run, data.limit
    if data.is_label or run.fed.bad_table is not None:
        return
    advice, numbering = tr("If the ids should count from 0, renumber them."), Numbering(range(1, limit + 1), 1)
    from_one = [one for one in data.tainted if (one.column.lowest, one.column.highest) == (1, limit)]
    edge_lists = [one for one in from_one if len(shape := run.of(one.node).shape) == 2 and 2 in shape]
    for site in sorted(edge_lists, key=lambda one: run.of(one.node).first):
        if change := _change(run, site, numbering):
            yield Candidate(advice, site.node, [change], data.findings(site.node))
    if not edge_lists and data.roots and set(data.roots) <= set(from_one) and data.bad.op != "index_put":
        has_other_end = any(
            key != root.key and 2 * len(column.counts) > limit and 1 <= column.lowest <= column.highest <= limit
            for root in data.roots
            for key, column in run.of(root.node).columns.items()
        )
        for place, changes in () if has_other_end else _ways(data, numbering):
            yield Candidate(advice, place, changes, data.findings(place))
    if data.values[-1] >= 2 * max(len(data.values), limit) and data.roots:
        advice = tr(
            "These look like ids of their own, and not row numbers. Map each to its row, in the order of the rows."
        )
        yield Candidate(advice, data.origin, findings=data.findings())


@fixer("values", rank=32, given=bad_data)
def scale_targets(data: BadData) -> Iterator[Candidate]:
    if len(data.values) > 2 and data.values[0] >= 0 and 127 < data.values[-1] <= 255:
        advice = tr("If the targets are pixels, scale them to run from 0 to 1.")
        for site, changes in _ways(data, Scaling(data.values)):
            yield Candidate(advice, site, changes, data.findings())


def _relies_on_numbers(data: BadData, reader: ast.expr) -> bool:
    """A list with a name for each output expects predictions from 0. Thresholds say nothing of the numbering."""
    match reader:
        case ast.Subscript(value=ast.Name(id=name)):
            table = data.run.stack[0].variables.get(name)
            return not (isinstance(table, list | tuple) and len(table) == data.limit)
        case ast.Compare(ops=[ast.Eq() | ast.NotEq()]) | ast.BinOp() | ast.Subscript():
            return True
    return reader in by_value(data)


def counted_from_zero(data: BadData) -> list[ast.AST]:
    """The other data that fills the head, where the bad data has as many classes and lacks the 0 that was fed too.

    It is empty where that 0 is a class which a library or a mapping has added, such as the background.
    """
    run, classes = data.run, set(range(data.limit))
    own = {value for root in data.roots for value in root.column.counts}
    if not (data.is_label and own and 0 in data.fed and 0 not in own and own == {min(own) + one for one in classes}):
        return []
    behind = run.flow.upstream(root.node for root in data.roots)
    fitting = (
        node for node, seen in run.seen.items() if any(set(one.counts) == classes for one in seen.columns.values())
    )
    return [node for node in fitting if node not in behind]


def _ways(data: BadData, numbering: Numbering) -> Iterator[Way]:
    """All sources alike, with those that were made as they were. Then each alone, since one may be another field."""
    twins = [other for other in data.other_roots if _is_twin(data, other)]
    own = list({_source(data, root): root for root in data.roots}.values())
    every = list({_source(data, root): root for root in (*data.roots, *twins)}.values())
    smallest_first = sorted(own, key=lambda root: root.column.size)
    groups = dict.fromkeys([tuple(every), *((root,) for root in smallest_first)])
    # Where the code numbers what it is given, each source would get a numbering of its own.
    options = [
        zip(*(list(_ways_from(data, root, numbering)) for root in group), strict=False)
        for group in groups
        if group and not (numbering.is_by_data and len(every) > 1)
    ]
    for chosen in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*options))):
        yield chosen[0][0], [change for _, changes in chosen for change in changes]


def _is_twin(data: BadData, other: TaintedExpr) -> bool:
    """Whether another source is made as one of the data's is: the same column of a table, or by the same call."""

    def maker(node: ast.expr) -> object:
        return data.run.callee(node) or type(node)

    return any(_source(data, root) is _source(data, other) for root in data.roots) or any(
        root.key[-1:] == other.key[-1:] and (root.key or maker(root.node) == maker(other.node)) for root in data.roots
    )


def _source(data: BadData, root: TaintedExpr) -> ast.expr:
    """Every use of a variable that was changed in place has one source."""
    changed = data.changed_in_place(root)
    return changed[1] if changed else root.node


def _ways_from(data: BadData, root: TaintedExpr, numbering: Numbering) -> Iterator[Way]:
    run = data.run
    if changed := data.changed_in_place(root):
        name, value = changed
        kind, document = run.of(name).kind.__name__, run.document(value)
        if kind in _ARRAYS and (text := numbering.of(name.id, kind, run, value)):
            around = document.ancestors(value)
            block = next(node for node in around if isinstance(run.parent(node), ast.Module | ast.FunctionDef))
            yield value, [edits.insert_after(document, document.statement(block), f"{name.id} = {text}")]
            return
    # With new numbers these would pick other rows. What is only printed or asserted changes no training.
    tests = (test for test in by_value(data) if not isinstance(run.statement(test), ast.Expr | ast.Assert))
    choosing = [node for test in tests for node in operands(test)]
    shared = [site for site in _shared(data, root) if not any(data.descends(node, site.node) for node in choosing)]
    assigned = next((one for one in shared if not one.key and run.target(one.node)), None)
    sites = [assigned, *(one for one in shared if one.key), *shared]
    for site in dict.fromkeys(filter(None, sites)):
        if changes := _in_mapping(run, site.node, numbering):
            yield site.node, changes
        elif (run.of(site.node).count == 1 or not numbering.is_by_data) and (change := _change(run, site, numbering)):
            yield site.node, [change]


def _shared(data: BadData, root: TaintedExpr) -> list[TaintedExpr]:
    """The places that all of the root's data passes through, the earliest first."""
    run = data.run
    family = [one for one in data.everywhere if data.descends(one.node, root.node)]
    if root in data.tainted:  # Other columns of its table are other fields.
        family = [
            one for one in family if one in data.tainted or one.node not in {known.node for known in data.tainted}
        ]
    around = [root.node, *run.document(root.node).ancestors(root.node)]
    # In `DataFrame({"id": choice(ids, 200)})`, the data is the column, and not what it was drawn from.
    whole = max((one.column.counts for one in family if one.node in around), key=Counter.total, default=None)
    tensors = [one.node for one in family if run.of(one.node).is_tensor and one in data.tainted]

    def has_all(one: TaintedExpr) -> bool:
        is_whole = one.column.counts == whole or run.of(one.node).count == run.of(root.node).count > 1
        is_column_of_it = len(run.of(root.node).shape) == 2 and run.of(one.node).shape == run.of(root.node).shape[:1]
        later = (node for node in tensors if run.of(node).first > run.of(one.node).first)
        is_passed = all(data.descends(node, one.node) for node in later)
        return (is_whole or is_column_of_it) and is_passed and not data.is_drawn_from(one)

    in_use = [one for one in family if one in data.tainted] if root in data.tainted else family
    return sorted(filter(has_all, in_use), key=lambda one: run.of(one.node).first)


def _in_mapping(run: ObservedRun, node: ast.expr, numbering: Numbering) -> list[Replacement]:
    """A dict from names to labels, written out or made by `enumerate(names, 1)`."""
    document = run.document(node)
    if isinstance(numbering, Scaling):
        return []
    if isinstance(node, ast.Dict) and all(run.value(value) in numbering.values for value in node.values):
        return [edits.replace(document, value, str(numbering.position(run.value(value)))) for value in node.values]
    if not isinstance(node, ast.DictComp) or numbering.step != 1:
        return []
    source = node.generators[0].iter
    if isinstance(source, ast.Call) and run.callee(source) == "enumerate" and isinstance(node.value, ast.Name):
        return [edits.replace(document, source, f"enumerate({run.source(source.args[0])})")]
    return [edits.replace(document, node.value, shifted(run, node.value, -numbering.values[0]))]


def _change(run: ObservedRun, site: TaintedExpr, numbering: Numbering) -> Replacement | None:
    node, document, kind = site.node, run.document(site.node), run.of(site.node).kind.__name__
    if site.key:
        return _column_change(run, site, numbering)
    if isinstance(node, ast.ListComp) and run.of(node.elt).kind is int:
        node, kind = node.elt, "int"
    if kind not in _ARRAYS and not kind.startswith("int"):
        return None
    if numbering.step == 1 and kind != "list":
        return edits.replace(document, node, shifted(run, node, -numbering.values[0]))
    text = numbering.of(edits.operand(document, node), kind, run, node)
    return edits.replace(document, node, text) if text else None


def _column_change(run: ObservedRun, site: TaintedExpr, numbering: Numbering) -> Replacement | None:
    node, column, document = site.node, site.key[-1], run.document(site.node)
    kind, target = run.of(node).kind.__name__, run.target(node)

    def renumbered(text: str, kind: str) -> str | None:
        return numbering.of(text, kind, run, node)

    if kind in ("Dataset", "DatasetDict") and (text := renumbered(f"row[{edits.literal(column)}]", "int")):
        return edits.call_method(document, node, f"map(lambda row: {{{edits.literal(column)}: {text}}})")
    if column == "targets" and isinstance(node, ast.Call) and not keyword(node, "target_transform"):
        return edits.set_keyword(document, node, "target_transform", f"lambda label: {renumbered('label', 'int')}")
    if kind == "DataFrame" and isinstance(target, ast.Name):
        variable, kind = f"{target.id}[{edits.literal(column)}]", "Series"
    elif kind == "DataFrame" and str(column).isidentifier():
        text = renumbered(f"table[{edits.literal(column)}]", "Series")
        return edits.call_method(document, node, f"assign({column}=lambda table: {text})")
    elif isinstance(target, ast.Tuple) and isinstance(column, int) and column < len(target.elts):
        variable, kind = run.source(target.elts[column]), "ndarray"
    else:
        return None
    text = renumbered(variable, kind)
    return edits.insert_after(document, run.statement(node), f"{variable} = {text}") if text else None
