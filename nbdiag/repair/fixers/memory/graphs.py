"""Autograd keeps graphs that no `backward()` will use: in a loop's results, or during evaluation."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from nbdiag.model.memory import Holder, Memory
from nbdiag.model.text import Text, code, joined, tr
from nbdiag.repair import room
from nbdiag.repair.fixers.fixer import Candidate, fixer
from nbdiag.repair.fork.dataflow import last_name
from nbdiag.repair.fork.run import ObservedRun, operands
from nbdiag.usercode import edits
from nbdiag.usercode.edits import Replacement
from nbdiag.usercode.names import names_in
from nbdiag.usercode.safe_inspect import is_a, is_module


@dataclass(frozen=True)
class Gathering:
    run: ObservedRun
    kept: dict[ast.expr, Holder]  # what is added at each step, and to what


@dataclass(frozen=True)
class Evaluation:
    """A running call of a model, of whose result no gradients are taken."""

    run: ObservedRun
    memory: Memory
    call: ast.Call
    torch: str  # as the code there spells it

    def without_gradients(self) -> list[Replacement]:
        statement = self.run.statement(self.call)
        return edits.wrap(self.run.document(statement), statement, statement, f"with {self.torch}.no_grad():")


def gathering(run: ObservedRun) -> Gathering | None:
    holders = room.growing(run.goal.memory) if run.goal.memory else []
    kept = {node: holder for holder in holders for node in _kept_in(run, holder)}
    return Gathering(run, kept) if kept else None


def in_a_step(run: ObservedRun) -> ObservedRun | None:
    """Memory may also run out in a loss, or between the layers of a method such as `encode`."""
    memory = run.goal.memory
    if memory is None or room.is_held_by_others(memory):
        return None
    holds_much = 10 * (room.for_a_step(memory) - memory.free - memory.cache) > memory.total
    return (
        run if memory.work.phase in ("forward", "backward") or (memory.work.phase == "other" and holds_much) else None
    )


@functools.cache
def evaluation(run: ObservedRun) -> Evaluation | None:
    call = model_call(run)
    if not (in_a_step(run) and run.goal.memory and call) or trains(run) or not (torch := run.spelling("torch", call)):
        return None
    return Evaluation(run, run.goal.memory, call, torch)


@fixer("memory", rank=1, given=gathering, settles=True)
def keep_values_alone(found: Gathering) -> Iterator[Candidate]:
    """`losses.append(loss)` and `total += loss` keep each step's whole graph."""
    run = found.run
    kept = {node: holder for node, holder in found.kept.items() if not _is_differentiated(run, node)}
    if not kept:
        return
    first, holders = next(iter(kept)), list(kept.values())
    document, torch = run.document(first), run.spelling("torch", first)
    loop = next((node for node in document.ancestors(first) if isinstance(node, ast.For | ast.While)), None)
    is_all_graphs = all(8 * (holder.size - holder.graph) < holder.size for holder in holders)
    is_scalars = all(holder.accumulator and holder.accumulator.scalars for holder in holders)
    is_packed = any(isinstance(node, ast.Tuple | ast.List | ast.Dict) for node in kept)
    emptying = _emptying(run, holders[0])
    # This edit is right whatever the model returns.
    if is_all_graphs and (is_packed or not is_scalars) and loop and torch and not _takes_gradients(run, loop):
        block = edits.wrap(document, loop, loop, f"with {torch}.no_grad():")
        yield Candidate(joined([tr("Evaluate without gradients."), *emptying]), first, block, cannot_hide=True)
    if not is_packed:
        advice = tr(
            "Keep the values of {name} alone, so that the memory of each step is freed.", name=code(run.excerpt(first))
        )
        changes = []
        for node, holder in kept.items():  # Later code expects a tensor.
            calls = ["detach()"] if holder.graph and "detach" not in run.source(node) else []
            calls += [] if (is_scalars or is_all_graphs) and calls else ["cpu()"]
            changes.append(edits.call_method(run.document(node), node, ".".join(calls)))
        yield Candidate(joined([advice, *emptying]), first, changes, cannot_hide=True)


@fixer("memory", rank=2, given=gathering, settles=True)
def backward_for_each_batch(found: Gathering) -> Iterator[Candidate]:
    """One `backward()` after the loop needs the graphs of all the samples, however they are cut into batches."""
    run = found.run
    for kept in filter(lambda node: _is_differentiated(run, node), found.kept):
        loop = next((node for node in run.document(kept).ancestors(kept) if isinstance(node, ast.For)), None)
        if loop and any(is_a(run.value(node), "torch.utils.data", "DataLoader") for node in ast.walk(loop.iter)):
            advice = tr("Call `backward()` on each batch's loss, inside the loop. The gradients add up by themselves.")
            yield Candidate(advice, kept)


@fixer("memory", rank=20, given=evaluation, reading="evaluate")
def evaluate_without_gradients(work: Evaluation) -> Iterator[Candidate]:
    if work.memory.work.recording:
        is_enough = work.memory.work.gathering  # Each pass fitted, and only their graphs together did not.
        yield Candidate(tr("Evaluate without gradients."), work.call, work.without_gradients(), cannot_hide=is_enough)


def model_call(run: ObservedRun) -> ast.Call | None:
    """The outermost running call of a model, or of a method such as `encode` that is given a tensor."""

    def is_method(call: ast.Call) -> bool:
        is_given_data = any(run.of(node).device for node in operands(call))
        return isinstance(call.func, ast.Attribute) and is_module(run.value(call.func.value)) and is_given_data

    calls = (node for node in reversed(run.operations) if isinstance(node, ast.Call))
    return next((call for call in calls if is_module(run.value(call.func)) or is_method(call)), None)


def trains(run: ObservedRun) -> bool:
    """Whether gradients may be taken of what a running call returns. What is stored on `self` cannot be followed."""
    if run.functions & {"training_step", "compute_loss"}:
        return True
    calls = (operation for operation in run.operations if isinstance(operation, ast.Call))
    return any(_is_differentiated(run, call) or isinstance(run.target(call), ast.Attribute) for call in calls)


def _emptying(run: ObservedRun, holder: Holder) -> list[Text]:
    """What the failing cell makes anew needs no words."""
    failing = [document for document in run.recorder.documents if not document.file][-1:]
    assignments = (node for document in failing for node in document.tree.body if isinstance(node, ast.Assign))
    is_made_anew = any(holder.name in names_in(node).sets - names_in(node).reads for node in assignments)
    if holder.kind != "variable" or holder.accumulator is None or is_made_anew:
        return []
    return [
        tr("Empty {name} too, which still holds what the steps so far put there.", name=code(holder.accumulator.name))
    ]


def _kept_in(run: ObservedRun, holder: Holder) -> Iterator[ast.expr]:
    """What is added to it, on the line where the kernel saw it grow."""
    place = holder.accumulator.grown_at if holder.accumulator else None
    line = place and (place.cell, place.file, place.line)
    for node, home in run.flow.homes.items():
        if (home.cell, home.file, getattr(node, "lineno", 0)) != line or (kept := _kept(node)) is None:
            continue
        # In `x = x + block(x)` each step is made of the sum so far: that is a model, and no list of results.
        is_residual = isinstance(node, ast.stmt) and bool(names_in(node).sets & names_in(kept).reads)
        if not (
            is_residual or isinstance(kept, ast.Constant) or getattr(run.flow.scope(node), "name", "") == "forward"
        ):
            yield kept


def _kept(node: ast.AST) -> ast.expr | None:
    match node:
        case (
            ast.Call(func=ast.Attribute(attr="append" | "extend"), args=[value])
            | ast.AugAssign(op=ast.Add(), value=value)
        ):
            return value
        case ast.Assign(targets=[ast.Subscript()], value=value):
            return value
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(left=ast.Name(id=same), right=value)) if (
            name == same
        ):
            return value
        case ast.Assign(
            targets=[ast.Name(id=name)], value=ast.Call(args=[ast.List(elts=parts) | ast.Tuple(elts=parts), *_])
        ):
            return parts[1] if len(parts) == 2 and last_name(parts[0]) == name else None
    return None


def _is_differentiated(run: ObservedRun, node: ast.expr) -> bool:
    """Whether gradients may be taken of the node's value, by code that has not run yet."""
    return any(_takes_gradients(run, statement, besides=node) for statement in _uses(run, node))


def _takes_gradients(run: ObservedRun, statement: ast.stmt, besides: ast.expr | None = None) -> bool:
    functions = (one for one in run.flow.homes if isinstance(one, ast.FunctionDef))
    takers = {"backward", "grad"}
    takers |= {one.name for one in functions if takers.intersection(map(last_name, ast.walk(one)))}
    calls = (call for call in ast.walk(statement) if isinstance(call, ast.Call) and call is not besides)
    return any(last_name(call.func) in takers for call in calls)


def _uses(run: ObservedRun, node: ast.expr) -> Iterator[ast.stmt]:
    """The forward slice, to the end of the function or the cell: the statements that may use the node's value."""
    block, own = run.flow.scope(node) or run.document(node).tree, run.statement(node)
    simple = (one for one in ast.walk(block) if isinstance(one, ast.stmt) and not hasattr(one, "body"))
    later = (one for one in simple if (one.lineno, one.col_offset) >= (own.lineno, own.col_offset))
    fed: set[str] = set()
    for statement in sorted(later, key=lambda one: (one.lineno, one.col_offset)):
        if statement is own or names_in(statement).reads & fed:
            yield statement
            match statement:
                case ast.Assign(value=ast.Call(func=ast.Attribute(attr="item" | "tolist" | "numpy"))):
                    pass
                case ast.Assign(targets=targets):
                    fed |= names_in(*targets).reads | names_in(*targets).sets
                case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                    fed |= names_in(target).reads | names_in(target).sets
                case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append" | "extend", value=container))):
                    fed |= names_in(container).reads
