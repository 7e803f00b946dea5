"""A model, or a part of one, that was left on the CPU. On the GPU it has to be trained and saved as the rest is."""

import ast
from collections.abc import Iterator
from typing import Any

from nbdiag.model.text import code, tr
from nbdiag.repair.fixers.fixer import Candidate, fixer
from nbdiag.repair.fixers.libraries import lightning_trainer, with_option
from nbdiag.repair.fixers.placement.devices import moving
from nbdiag.repair.fork.run import ObservedRun, keyword
from nbdiag.usercode import edits
from nbdiag.usercode.edits import Replacement
from nbdiag.usercode.safe_inspect import descends_from, is_a, is_module, is_tensor, variables


@fixer("device", rank=4, settles=True)
def layer_made_in_forward(run: ObservedRun) -> Iterator[Candidate]:
    for call in filter(None, (run.maker(module) for module in run.modules if _is_on_cpu(module))):
        if getattr(run.flow.scope(call), "name", "") == "forward" and list(run.value(call).parameters()):
            advice = tr(
                "Make this layer in `__init__`. One made in `forward` is new at each call, and is never trained."
            )
            yield Candidate(advice, call)


@fixer("device", rank=10, reading="device")
def lightning_accelerator(run: ObservedRun) -> Iterator[Candidate]:
    """Lightning moves the model itself, and would undo a `.to()`."""
    call = lightning_trainer(run)
    if call and (given := keyword(call, "accelerator")) and run.value(given) == "cpu":
        yield from with_option(run, call, "accelerator", '"gpu"', tr("Let Lightning run the model on the GPU."))


@fixer("device", rank=11, reading="device")
def register_with_module(run: ObservedRun) -> Iterator[Candidate]:
    """What a module holds in a plain attribute or list is not moved with it."""
    found: dict[ast.expr, tuple[list[Replacement], bool]] = {}
    for module in dict.fromkeys(inner for outer in run.modules for inner in outer.modules()):
        for name, held in vars(module).items():
            for target, value in _assignments(run, type(module), name):
                if changes := _registration(run, target, value, held):
                    found.setdefault(value, (changes, not is_tensor(held) or held.requires_grad))
    if not found:
        return
    first = max(found, key=lambda value: found[value][1])
    name = code(run.name(first))
    if found[first][1]:
        advice = tr("Register {name} with its module, so that it is moved, trained and saved with it.", name=name)
    else:
        advice = tr("Make {name} a buffer, so that it moves with its module.", name=name)
    yield Candidate(advice, first, [change for changes, _ in found.values() for change in changes])
    yield Candidate(advice, first)


@fixer("device", rank=12, reading="device")
def move_before_the_optimizer(run: ObservedRun) -> Iterator[Candidate]:
    """An optimizer's state is made or loaded beside the weights, and stays there when the model is moved."""
    owners = (frame.f_locals.get("self") for frame in run.frames)
    parted = {
        id(weight)
        for optimizer in owners
        if is_a(optimizer, "torch.optim", "Optimizer")
        for weight, state in vars(optimizer).get("state", {}).items()  # Lightning's wrapper has none.
        if is_tensor(weight) and weight.is_cuda
        if any(is_tensor(part) and part.is_cpu for key, part in state.items() if key != "step")
    }
    for move in run.calls("to", "cuda"):
        model = run.value(move)
        if is_module(model) and parted & set(map(id, model.parameters())) and (call := _outer_maker(run, model)):
            yield _moved_when_made(run, call, move)


@fixer("device", rank=13, reading="device")
def move_model(run: ObservedRun) -> Iterator[Candidate]:
    """The whole model where none of it is on the GPU, and else the part that was added since."""
    left = dict.fromkeys(filter(_is_on_cpu, [*run.modules, *map(run.value, run.upstream)]))
    moved = [run.value(call) for call in run.calls("to", "cuda", "cpu")]
    made = {module: call for module in left if (call := _outer_maker(run, module))}
    whole = [module for module in made if all(weight.is_cpu for weight in module.parameters())]
    whole = [module for module in whole if not any(module in other.modules() for other in whole if other is not module)]
    for module in dict.fromkeys([*whole, *made]):
        if not any(module is one for one in moved):
            yield _moved_when_made(run, made[module], made[module])


@fixer("device", rank=14, reading="device")
def move_model_back(run: ObservedRun) -> Iterator[Candidate]:
    """A model that was taken off the GPU: by `.cpu()` to save it, or by Lightning at the end of `fit`."""
    if not run.modules or not _is_on_cpu(model := run.modules[0]):
        return
    last_move = next((call for call in run.calls("to", "cuda", "cpu") if run.value(call) is model), None)
    for running in run.stack:
        names = (name for name, value in variables(running.variables) if value is model and name != "self")
        if name := next(names, None):
            document = run.document(running.statement)
            around = (running.statement, *document.ancestors(running.statement))
            top = document.statement(
                next(one for one in around if isinstance(run.parent(one), ast.Module | ast.FunctionDef))
            )
            change = edits.insert_before(document, top, f"{name}.{moving(run, running.operation or top)}")
            yield Candidate(tr("Move {name} to the GPU.", name=code(name)), last_move or top, [change])
    match last_move:  # In a loop, as for a checkpoint of each epoch, it leaves the GPU again and again.
        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner))):
            back = edits.insert_after(
                run.document(last_move), run.statement(last_move), f"{owner}.{moving(run, last_move)}"
            )
            yield Candidate(tr("Move {name} to the GPU.", name=code(owner)), last_move, [back])


def _is_on_cpu(module: Any) -> bool:
    if descends_from(module, "torchmetrics", "Metric"):  # Its state is neither a parameter nor a buffer.
        return bool(module.device.type == "cpu")
    return is_module(module) and any(one.is_cpu for one in (*module.parameters(), *module.buffers()))


def _moved_when_made(run: ObservedRun, call: ast.Call, origin: ast.Call) -> Candidate:
    advice = tr("Put {name} on the GPU when it is made.", name=code(run.name(call)))
    return Candidate(advice, origin, [edits.call_method(run.document(call), call, moving(run, call))])


def _registration(run: ObservedRun, target: ast.Attribute, value: ast.expr, held: Any) -> list[Replacement]:
    document, nn = run.document(value), run.spelling("torch.nn", value)
    items = list(held.values() if type(held) is dict else held if type(held) in (list, tuple) else ())
    kind = "Dict" if type(held) is dict else "List"
    if nn and _holds_layers(items):
        return [*edits.surround(document, value, f"{nn}.Module{kind}(", ")")]
    if nn and kind == "List" and items and all(map(_holds_layers, items)):
        return [*edits.surround(document, value, f"{nn}.ModuleList(map({nn}.ModuleList, ", "))")]
    if nn and items and all(is_tensor(item) and item.requires_grad and item.is_leaf for item in items):
        return [*edits.surround(document, value, f"{nn}.Parameter{kind}(", ")")]
    is_read = any(isinstance(node, ast.Attribute) and node.attr == target.attr for node in run.upstream)
    if not (is_tensor(held) and held.is_cpu and is_read):
        return []
    if nn and held.requires_grad:
        return [*edits.surround(document, value, f"{nn}.Parameter(", ")")]
    if isinstance(run.parent(value), ast.Tuple):
        return []  # A call cannot stand in for one share of an assignment.
    buffer = f'{run.source(target.value)}.register_buffer("{target.attr}", {run.source(value)}, persistent=False)'
    return [edits.replace(document, run.statement(value), buffer)]


def _holds_layers(items: Any) -> bool:
    """Whether it is a plain list of modules, of which some were left on the CPU."""
    return type(items) in (list, tuple) and all(map(is_module, items)) and any(map(_is_on_cpu, items))


def _assignments(run: ObservedRun, owner: type, name: str) -> Iterator[tuple[ast.Attribute, ast.expr]]:
    if name.startswith("_") or owner.__module__.startswith("torch."):
        return
    classes = {base.__name__ for base in owner.__mro__}
    for node in run.seen:
        target = run.target(node)
        if isinstance(target, ast.Attribute) and target.attr == name and isinstance(node, ast.expr):
            names = [getattr(outer, "name", "") for outer in run.document(node).ancestors(node)]
            if "__init__" in names and classes.intersection(names):
                yield target, node


def _outer_maker(run: ObservedRun, module: Any) -> ast.Call | None:
    """The call whose result is kept under a name, such as `build()` and not the `Net()` inside it."""
    calls = sorted((call for call in run.calls() if run.value(call) is module), key=run.flow.time)
    calls = [call for call in calls if not _is_in_a_modules_constructor(run, call)]
    return next((call for call in calls if run.target(call)), calls[0] if calls else None)


def _is_in_a_modules_constructor(run: ObservedRun, call: ast.Call) -> bool:
    """A layer that is made there moves with its module."""
    function = run.flow.scope(call)
    if function is None or getattr(function, "name", "") != "__init__":
        return False
    owner = getattr(run.parent(function), "name", "")
    return any(base.__name__ == owner for module in run.recorder.makers for base in type(module).__mro__)
