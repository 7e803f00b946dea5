"""A tensor on the wrong device. Put it on the GPU where it is made, or else where it is used."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbdiag.model.text import code, tr
from nbdiag.repair.fixers.fixer import Candidate, fixer
from nbdiag.repair.fixers.libraries import training_arguments, with_option
from nbdiag.repair.fork.recorder import device_of
from nbdiag.repair.fork.run import ObservedRun, keyword, operands
from nbdiag.usercode import edits
from nbdiag.usercode.safe_inspect import is_a, is_module, is_tensor

_FACTORIES = ("tensor", "as_tensor", "zeros", "ones", "empty", "full", "arange", "linspace", "eye")
_DRAWS = ("rand", "randn", "randint", "randperm")  # On the GPU these would draw other numbers.
_WANTS_THE_HOST = ("to numpy", "Tensor.cpu()", "should be a 1D CPU")


@dataclass(frozen=True)
class Strays:
    """The operands on the CPU of each running operation. What a caller hands over is better moved there."""

    run: ObservedRun
    by_operation: list[list[ast.expr]]


def strays_of(run: ObservedRun) -> Strays:
    found = ([node for node in operands(one) if _is_astray(run, node)] for one in reversed(run.operations))
    return Strays(run, list(filter(None, found)))


@fixer("device", rank=1, reading="device", settles=True)
def copy_to_host(run: ObservedRun) -> Iterator[Candidate]:
    if run.failing is None or not any(words in run.message for words in _WANTS_THE_HOST):
        return
    on_gpu = [node for node in operands(run.failing) if run.of(node).device == "cuda"]
    on_gpu = [node for node in on_gpu if "1D CPU" not in run.message or len(run.of(node).shape) == 1]
    changes = []
    for node in on_gpu:
        seen, document = run.of(node), run.document(node)
        if seen.is_tensor:
            changes.append(edits.call_method(document, node, "detach().cpu()" if seen.needs_grad else "cpu()"))
        else:
            changes.append(edits.replace(document, node, f"[part.detach().cpu() for part in {run.source(node)}]"))
    if changes:
        yield Candidate(tr("Copy {name} to the CPU first.", name=code(run.excerpt(on_gpu[0]))), on_gpu[0], changes)


@fixer("device", rank=2, reading="device", settles=True)
def do_not_pin(run: ObservedRun) -> Iterator[Candidate]:
    if "cannot pin" not in run.message:
        return
    advice = tr("The data is on the GPU already, so do not pin it.")
    if loaders := [call for call in run.calls("DataLoader") if call in run.upstream and keyword(call, "pin_memory")]:
        changes = [edits.set_keyword(run.document(call), call, "pin_memory", "False") for call in loaders]
        yield Candidate(advice, loaders[0], changes)
    yield from with_option(run, training_arguments(run), "dataloader_pin_memory", "False", advice)


@fixer("device", rank=3, reading="device", settles=True)
def load_onto_this_gpu(run: ObservedRun) -> Iterator[Candidate]:
    call = run.failing
    if isinstance(call, ast.Call) and run.callee(call) == "load" and "_load" in " ".join(run.functions):
        advice = tr("Load the tensors onto this machine's GPU, whichever they were saved from.")
        yield Candidate(
            advice, call, [edits.set_keyword(run.document(call), call, "map_location", device_at(run, call))]
        )


@fixer("device", rank=19, reading="device")
def index_on_the_cpu(run: ObservedRun) -> Iterator[Candidate]:
    """A tensor on the CPU may be large, or be needed there. Only the rows that are picked may have to move."""
    picking = run.failing
    if not isinstance(picking, ast.Subscript) or run.of(picking.value).device != "cpu":
        return
    is_computed_with = isinstance(run.parent(picking), ast.BinOp | ast.Compare)
    indices = [node for node in operands(picking)[1:] if run.of(node).is_tensor and run.of(node).device == "cuda"]
    if indices and not is_computed_with:
        changes = [edits.call_method(run.document(node), node, "cpu()") for node in indices]
        yield Candidate(tr("Copy {name} to the CPU first.", name=code(run.excerpt(indices[0]))), indices[0], changes)


@fixer("device", rank=20, given=strays_of, reading="device")
def keep_what_to_returns(strays: Strays) -> Iterator[Candidate]:
    """`x.to(device)` alone moves nothing. All such statements are mended at once."""
    run = strays.run
    alone = (
        call for call in run.calls("to", "cuda") if isinstance(run.parent(call), ast.Expr) and run.of(call).is_tensor
    )
    names = {call: run.source(call.func.value) for call in alone if isinstance(call.func, ast.Attribute)}
    astray = {run.source(node) for nodes in strays.by_operation for node in nodes}
    if first := next((call for call, name in names.items() if name in astray), None):
        changes = [
            one for call, name in names.items() for one in edits.surround(run.document(call), call, f"{name} = ", "")
        ]
        yield Candidate(tr("Keep what `.to()` returns: it leaves the tensor itself where it is."), first, changes)


@fixer("device", rank=21, given=strays_of, reading="device")
def make_on_gpu(strays: Strays) -> Iterator[Candidate]:
    for astray in strays.by_operation:
        yield from _at_birth(strays.run, astray)


@fixer("device", rank=22, given=strays_of, reading="device")
def move_batch(strays: Strays) -> Iterator[Candidate]:
    """Every tensor that was unpacked with the stray one, since the labels would be next."""
    run = strays.run
    for node in (node for nodes in strays.by_operation for node in nodes):
        unpacked = next((one.value for one in run.flow.definitions(node) if one.kind == "part"), None)
        binder = unpacked and run.parent(unpacked)
        if unpacked is None or not isinstance(binder, ast.For | ast.Assign):
            continue
        target = binder.target if isinstance(binder, ast.For) else binder.targets[0]
        names, values = [part.id for part in ast.walk(target) if isinstance(part, ast.Name)], run.variables(unpacked)
        moved = {
            name: _moved(run, name, type(values[name]), node) for name in names if device_of(values.get(name)) == "cpu"
        }
        if not moved:
            continue
        text, document = f"{', '.join(moved)} = {', '.join(moved.values())}", run.document(binder)
        if isinstance(binder, ast.For):
            change = edits.insert_before(document, binder.body[0], text)
        else:
            change = edits.insert_after(document, binder, text)
        yield Candidate(tr("Move each batch to the GPU."), binder, [change])


@fixer("device", rank=23, given=strays_of, reading="device")
def move_where_used(strays: Strays) -> Iterator[Candidate]:
    run = strays.run
    for nodes in strays.by_operation:
        if astray := [node for node in nodes if node in run.seen]:
            texts = (_moved(run, edits.operand(run.document(node), node), run.of(node).kind, node) for node in astray)
            changes = [edits.replace(run.document(node), node, text) for node, text in zip(astray, texts, strict=True)]
            advice = tr("Move {name} to the GPU.", name=code(run.excerpt(astray[0])))
            yield Candidate(advice, run.flow.birth(astray[0]), changes)


def _is_astray(run: ObservedRun, node: ast.expr) -> bool:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):  # as in `total += loss`
        return device_of(run.variables(node).get(node.id)) == "cpu"
    seen = run.of(node)
    return seen.device == "cpu" and (bool(seen.shape) or not seen.is_tensor)


def _at_birth(run: ObservedRun, astray: list[ast.expr]) -> Iterator[Candidate]:
    def stays_on_cpu(node: ast.AST) -> bool:
        seen = run.of(node)
        if isinstance(node, ast.Name) and all(one.kind == "part" for one in run.flow.definitions(node)[:1]):
            return seen.device != "cuda" and not _is_looped(run, node)
        return seen.device == "cpu" or (not seen.device and not is_a(seen.value, "torch.utils.data", "DataLoader"))

    path = run.flow.upstream([node for node in astray if not _is_looped(run, node)], stays_on_cpu)
    calls = [node for node in path if isinstance(node, ast.Call) and run.of(node).is_tensor]
    made = [call for call in calls if run.callee(call) in (*_FACTORIES, *_DRAWS)]
    made = [call for call in made if not keyword(call, "device") and not _is_index(run, call)]
    if made and not any(run.callee(node) in ("from_numpy", "cpu", "numpy") for node in path):
        changes = [
            edits.call_method(run.document(call), call, moving(run, call))
            if run.callee(call) in _DRAWS and not run.of(call).needs_grad
            else edits.set_keyword(run.document(call), call, "device", device_at(run, call))
            for call in made
        ]
        yield Candidate(tr("Make {name} on the GPU.", name=code(run.name(made[0]))), made[0], changes)
    for call in calls:
        # A tensor that is to be trained has to be on the GPU before it asks for gradients.
        if (
            run.callee(call) in ("Parameter", "Variable", "requires_grad_")
            and run.of(call).needs_grad
            and run.tensors(call)
        ):
            change = edits.call_method(run.document(call), run.tensors(call)[0], moving(run, call))
            yield Candidate(tr("Make {name} on the GPU.", name=code(run.name(call))), call, [change])
    births = list(dict.fromkeys(run.flow.birth(node) for node in astray if node in run.seen))
    if births and all(run.target(born) and run.of(born).is_tensor and not run.of(born).needs_grad for born in births):
        advice = tr("Put {name} on the GPU when it is made.", name=code(run.name(births[0])))
        yield Candidate(
            advice, births[0], [edits.call_method(run.document(one), one, moving(run, one)) for one in births]
        )


def _is_index(run: ObservedRun, node: ast.expr) -> bool:
    return isinstance(parent := run.parent(node), ast.Subscript) and node is parent.slice


def _is_looped(run: ObservedRun, node: ast.expr) -> bool:
    """Whether it is a batch: a loop's variable, or a part of one."""
    values = [one.value for one in run.flow.definitions(node) if one.kind == "part"]
    return any(isinstance(run.parent(value), ast.For | ast.comprehension) or _is_looped(run, value) for value in values)


def _moved(run: ObservedRun, text: str, kind: type, at: ast.expr) -> str:
    move = moving(run, at)
    if hasattr(kind, "to"):
        return f"{text}.{move}" if hasattr(kind, "cuda") else f"{text}.to({device_at(run, at)})"
    if issubclass(kind, dict):
        return f"{{name: part.{move} for name, part in {text}.items()}}"
    return f"[part.{move} for part in {text}]" if issubclass(kind, list) else f"tuple(part.{move} for part in {text})"


def moving(run: ObservedRun, at: ast.AST) -> str:
    device = device_at(run, at)
    return "cuda()" if device == '"cuda"' else f"to({device})"


def device_at(run: ObservedRun, at: ast.AST) -> str:
    """An expression for the GPU that is valid at a node: the user's own where there is one."""
    function, document, values = run.flow.scope(at), run.document(at), run.variables(at)
    parameters = [parameter.arg for parameter in function.args.args] if function else []
    is_method = parameters[:1] == ["self"] and getattr(function, "name", "") != "__init__"
    inputs = (name for name in parameters if is_tensor(values.get(name)) and values[name].is_cuda)
    if is_method and (name := next(inputs, None)):  # A module should follow its input, wherever that is.
        return f"{name}.device"
    known = [name for name in parameters if _is_gpu(values.get(name))]
    for node, seen in run.seen.items():
        if isinstance(node, ast.expr) and _is_gpu(seen.value) and isinstance(target := run.target(node), ast.Name):
            is_visible = run.flow.scope(node) in (None, function) and run.document(node).file == document.file
            if is_visible and seen.first < (run.of(at).first or seen.first + 1):
                known.append(target.id)
    if known:
        return known[0]
    owner = getattr(run.parent(function), "name", "") if function and is_method else ""
    for module in run.recorder.makers:
        if is_module(module) and type(module).__name__ == owner and any(one.is_cuda for one in module.parameters()):
            return "self.device" if hasattr(type(module), "device") else "next(self.parameters()).device"
    return '"cuda"'


def _is_gpu(value: Any) -> bool:
    return (type(value) is str or is_a(value, "torch", "device")) and str(value).partition(":")[0] == "cuda"
