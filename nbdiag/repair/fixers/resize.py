"""A head, a table or a layer's input of the wrong size. Swapped arguments and names in scope come before a number."""

import ast
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbdiag.model.text import Text, code, tr
from nbdiag.repair.fixers.fixer import Candidate, fixer
from nbdiag.repair.fixers.numbers import arguments_of, is_literal, places_of, shifted, varies, was_number, whole_number
from nbdiag.repair.fork.bad_data import BadData, bad_data
from nbdiag.repair.fork.run import ObservedRun, keyword
from nbdiag.usercode import edits
from nbdiag.usercode.safe_inspect import is_a, is_module, variables

_SIZE_OPTIONS = ("num_labels", "num_classes", "n_classes", "classes", "out_channels", "vocab_size", "type_vocab_size")
_CONFIG = "transformers.configuration_utils", "PretrainedConfig"
_INNER_SIZES = re.compile("head|layer|hidden|intermediate|embd|batch")
_DISTINCT = ("nunique", "unique", "set")
_LARGEST_TABLE = 2_000_000


@dataclass(frozen=True)
class WrongSize:
    """For bad `data`, a larger size than `needed` serves too."""

    run: ObservedRun
    arguments: Sequence[ast.expr]  # that may have set it
    built: int
    needed: int
    advice: Text
    data: BadData | None = None

    def fits(self, size: int | None) -> bool:
        """Of the larger sizes, only those that are nearer to the needed one than the wrong one was."""
        if size is None or self.data is None:
            return size == self.needed
        return self.needed <= size < 2 * self.needed - self.built

    def places(self) -> Iterator[ast.expr]:
        for argument in self.arguments:
            yield from places_of(self.run, argument, self.built)

    def candidate(self, place: ast.expr, *changes: edits.Replacement, advice: Text | None = None) -> Candidate:
        return Candidate(advice or self.advice, place, changes, self.data.findings() if self.data else ())

    def written(self, place: ast.expr, text: str) -> Candidate:
        return self.candidate(place, edits.replace(self.run.document(place), place, text))


@functools.cache
def wrong_size(run: ObservedRun) -> WrongSize | None:
    if data := bad_data(run):
        return _for_bad_data(data)
    mismatch, call = run.width_mismatch(), run.maker(run.modules[-1]) if run.modules else None
    if run.fault.operand or mismatch is None or call is None or _is_laid_out_otherwise(run.layer_input(), *mismatch):
        return None
    width, built = mismatch
    advice = tr("If its input is as you meant it, build the layer for the {width:,} values that reach it.", width=width)
    return WrongSize(run, [one for one in arguments_of(call) if was_number(run, one, built)][:1], built, width, advice)


@fixer("range", "shape", rank=20, given=wrong_size, reading="size")
def swap_sizes(size: WrongSize) -> Iterator[Candidate]:
    run = size.run
    builders = [call for call in run.calls() if is_module(run.value(call))]
    others = [one for call in builders for one in arguments_of(call) if size.fits(whole_number(run.value(one)))]
    for argument in size.arguments:
        for other in others:
            is_one_call = other in arguments_of(_call_of(run, argument))
            # Two numbers in different calls are more likely alike by chance, and so are a head's own two.
            are_named = not is_literal(argument) and not is_literal(other)
            is_head = size.data is not None and size.data.is_label
            if other is argument or not (are_named or (is_one_call and not is_head)):
                continue
            if not is_one_call and run.flow.scope(other) is not run.flow.scope(argument):
                continue
            names = {"first": code(run.excerpt(argument)), "second": code(run.excerpt(other))}
            yield size.candidate(
                argument,
                edits.replace(run.document(argument), argument, run.source(other)),
                edits.replace(run.document(other), other, run.source(argument)),
                advice=tr("If {first} and {second} stand in each other's place, swap them.", **names),
            )


@fixer("range", rank=21, given=wrong_size, reading="size")
def size_by_name(size: WrongSize) -> Iterator[Candidate]:
    run = size.run
    for place in size.places():
        is_the_users_pick = (
            is_literal(place) or isinstance(place, ast.Name | ast.Attribute) or run.callee(place) == "len"
        )
        if not is_the_users_pick or varies(run, place):
            continue
        for text, made in _counts_in_scope(size):
            if run.document(place).file == run.document(made).file and run.of(made).first < run.flow.time(place):
                yield size.written(place, text)


@fixer("range", "shape", rank=22, given=wrong_size, reading="size")
def resize(size: WrongSize) -> Iterator[Candidate]:
    for place in size.places():
        if text := _new_size(size, place):
            yield size.written(place, text)


@fixer("range", rank=23, given=wrong_size, reading="size")
def set_num_labels(size: WrongSize) -> Iterator[Candidate]:
    """A transformers model, or its config, that left the size of its head to the library."""
    run = size.run
    if size.data is None or not size.data.is_label:
        return
    for call in run.calls():
        made = run.value(call)
        config = getattr(made, "config", made) if is_module(made) else made
        is_config = is_a(config, *_CONFIG)
        if (
            not is_config
            or config.num_labels != size.built
            or (made is not config and run.callee(call) != "from_pretrained")
        ):
            continue
        if names := keyword(call, "id2label"):
            advice = tr(
                "The model has an output for each name in {names}. Add the name that is missing, or mend the line"
                " that makes this label.",
                names=code(f"id2label={run.excerpt(names)}"),
            )
            yield Candidate(advice, None)
        elif not keyword(call, "num_labels", "config"):
            sizing = edits.set_keyword(run.document(call), call, "num_labels", str(size.needed))
            yield size.candidate(call, sizing)
            if run.callee(call) == "from_pretrained":  # The checkpoint may have a head of the old size.
                yield size.candidate(
                    call, sizing, edits.set_keyword(run.document(call), call, "ignore_mismatched_sizes", "True")
                )


@fixer("range", rank=24, given=wrong_size, reading="size")
def size_table_in_config(size: WrongSize) -> Iterator[Candidate]:
    """A transformers config that left the size of a table to the library."""
    run = size.run
    if size.data is None or size.data.is_label:
        return
    for call in run.calls():
        config = run.value(call)
        if not is_a(config, *_CONFIG) or not run.callee(call).endswith("Config"):
            continue
        for option in ("type_vocab_size", "max_position_embeddings", "vocab_size"):
            if getattr(config, option, None) == size.built and not keyword(call, option):
                yield size.candidate(call, edits.set_keyword(run.document(call), call, option, str(size.needed)))


@fixer("range", "shape", rank=10)
def call_idle_layer(run: ObservedRun) -> Iterator[Candidate]:
    """`forward` forgets the layer that would give the width that is needed."""
    data, mismatch = bad_data(run), run.width_mismatch()
    widths = (data.limit, data.values[-1] + 1) if data and data.is_label else mismatch
    if not widths or run.failing is None:
        return
    for layer in run.idle_layers:
        if layer.inputs != widths[0] or layer.outputs < widths[1]:
            continue
        found = [tr("{layer} would fit here, and is never called.", layer=code(layer.name))]
        advice = tr("If {layer} belongs there, call it.", layer=code(layer.name))
        returned = [node for node in run.upstream if isinstance(run.parent(node), ast.Return)]
        for node in returned if data else run.tensors(run.failing):
            function = run.flow.scope(node)
            if function and getattr(run.parent(function), "name", "") == layer.owner:
                calling = f"{function.args.args[0].arg}.{layer.name}("
                yield Candidate(
                    advice, node, edits.surround(run.document(node), node, calling, ")"), found, likely=True
                )


@fixer("shape", rank=15)
def flatten_samples(run: ObservedRun) -> Iterator[Candidate]:
    """`x.view(-1, 400)` for images of another size. Where 400 divides them, it runs, and takes the batch apart."""
    for call in run.calls("view", "reshape"):
        match call:
            case ast.Call(func=ast.Attribute(value=maps), args=[_, width]) if len(run.of(maps).shape) == 4:
                shape, asked = run.of(maps).shape, run.value(width)
                is_wrong = isinstance(asked, int) and asked not in (-1, *shape[1:], math.prod(shape[1:]))
                if is_wrong and maps in run.upstream:
                    flat = f"{edits.operand(run.document(call), maps)}.flatten(1)"
                    advice = tr("If the images have the size that you meant, flatten each one whole.")
                    yield Candidate(advice, width, [edits.replace(run.document(call), call, flat)])


def is_the_layer(data: BadData, layer: Any) -> bool:
    if data.is_label:
        return data.limit in (vars(layer).get("out_features"), vars(layer).get("out_channels"))
    return getattr(layer, "weight", layer) is data.run.fed.bad_table


def _for_bad_data(data: BadData) -> WrongSize | None:
    run, needed = data.run, data.values[-1] + 1
    has_a_size = run.fed.bad_table is not None or (data.is_label and data.bad.kind != "probability")
    if not has_a_size or not data.limit < needed < _LARGEST_TABLE:
        return None
    arguments = []
    for layer, call in reversed(list(run.recorder.makers.items())):
        equal = [one for one in arguments_of(call) if was_number(run, one, data.limit)]
        if equal and is_the_layer(data, layer):
            arguments.append(equal[-1] if data.is_label else equal[0])  # A layer's outputs follow its inputs.
    for call in run.calls():
        takes_sizes = run.callee(call) in ("one_hot", "Embedding") or run.callee(call).endswith("Config")
        made = run.value(call)
        takes_sizes |= is_module(made) and not type(made).__module__.startswith("torch.nn")
        for one in reversed(arguments_of(call)):
            option = getattr(run.parent(one), "arg", None) or ""
            is_size = option in _SIZE_OPTIONS or (takes_sizes and not _INNER_SIZES.search(option))
            if is_size and was_number(run, one, data.limit) and one in run.upstream:
                arguments.append(one)
    if data.is_label:
        advice = tr("If the labels are numbered as you meant, give the model {size:,} outputs.", size=needed)
    else:
        advice = tr("If the ids are numbered as you meant, give the table {size:,} rows.", size=needed)
    return WrongSize(run, list(dict.fromkeys(arguments)), data.limit, needed, advice, data)


def _is_laid_out_otherwise(given: Any, width: int, built: int) -> bool:
    """Whether the layer is right, and its input lacks a transpose, a flatten or a batch dimension."""
    shape = tuple(given.shape)
    if len(shape) == 2:  # What an earlier layer made has its samples in rows.
        return not given.requires_grad and built in (shape[0], math.prod(shape))
    return built in (*shape[len(shape) > 3 :], math.prod(shape[1:])) or (len(shape) > 3 and width != shape[1])


def _call_of(run: ObservedRun, argument: ast.expr) -> ast.Call:
    return next(outer for outer in run.document(argument).ancestors(argument) if isinstance(outer, ast.Call))


def _counts_in_scope(size: WrongSize) -> Iterator[tuple[str, ast.expr]]:
    """Code for a size that fits and has to do with the data, with the expression that made it."""
    run, data = size.run, size.data
    assert data is not None
    holding = {one.node for one in data.everywhere}
    behind = set(run.flow.upstream(root.node for root in data.roots))
    draws = (root.node for root in data.roots if isinstance(root.node, ast.Call) and run.callee(root.node) == "randint")
    bounds = {run.flow.birth(one) for draw in draws for one in draw.args[:2]}
    values = dict(variables(run.stack[0].variables)) if run.stack else {}
    columns = {
        node.slice.id for node in run.seen if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name)
    }
    for node in run.seen:
        target = run.target(node)
        if not isinstance(node, ast.expr) or not isinstance(target, ast.Name) or run.flow.scope(node):
            continue
        name, value = target.id, values.get(target.id)
        if size.fits(whole_number(value)):
            if node in bounds or (not is_literal(node) and holding.intersection(run.flow.upstream([node]))):
                yield name, node
        elif _is_of_names(value) and name not in columns:
            if len(value) == size.needed or (size.fits(len(value)) and node in behind):  # type: ignore[arg-type]
                yield f"len({name})", node
        elif node in behind and type(value).__module__ == "__main__" and not is_module(value):
            counts = (
                field for field, held in getattr(value, "__dict__", {}).items() if whole_number(held) == size.needed
            )
            yield from ((f"{name}.{field}", node) for field in counts)


def _is_of_names(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and all(type(item) is str for item in value)


def _new_size(size: WrongSize, place: ast.expr) -> str | None:
    """In terms of the data where the user's own code was. A number stands only for a number."""
    run, needed = size.run, size.needed
    if is_literal(place):
        return str(needed)
    parts = [node for node in ast.walk(place) if isinstance(node, ast.expr)]
    if size.data and any(run.callee(node) in _DISTINCT for node in parts):
        arrays = (node for node in parts if run.of(node).kind.__name__ in ("Series", "ndarray", "Tensor"))
        if counted := next((node for node in arrays if run.callee(node) not in _DISTINCT), None):
            return f"int({edits.operand(run.document(counted), counted)}.max()) + 1"
    if size.data and needed - size.built <= 2:  # as where ids 0 and 1 are left to padding
        return shifted(run, place, needed - size.built)
    if not size.data and not needed % size.built:
        return f"{needed // size.built} * {edits.operand(run.document(place), place)}"
    if is_literal(run.flow.birth(place)) and not varies(run, place):
        return str(needed)
    for one in size.data.tainted[::-1] if size.data else ():
        target, seen = run.target(one.node), run.of(one.node)
        is_visible = not run.flow.scope(one.node) and seen.last < run.flow.time(place)
        if isinstance(target, ast.Name) and is_visible and seen.shape and one.column.highest == needed - 1:
            return f"int({target.id}.max()) + 1"
    return None
