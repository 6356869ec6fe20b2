"""Where a compiled module loses to eager PyTorch, leaves the losing parts to PyTorch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import fx

from cupola.base import stopwatch
from cupola.base.text import format_time
from cupola.base.torch_private import OpOverload
from cupola.build.build import Built, Prepared, prepare
from cupola.build.translate import listing
from cupola.capture.origin import sources_as_node_names
from cupola.errors import UnsupportedError
from cupola.module import CompiledModule
from cupola.options import TF32
from cupola.report.data import LAUNCH, Kernel
from cupola.verify.compare import Race, Referee
from cupola.verify.replay import replay

# On the CPU back end an engine is for portability, and does not claim to be the faster.
DEVICES = ("cuda",)


@dataclass
class _Part:
    """Nodes of the program, and the kernels that compute just those."""

    nodes: set[fx.Node]
    kernels: list[Kernel]


def loses(ours_us: float, theirs_us: float) -> bool:
    """By more than noise."""
    return ours_us > 1.03 * theirs_us + 3


def mend(
    built: Built, race: Race, referee: Referee, is_right: Callable[[CompiledModule], bool]
) -> tuple[Built, Race, str]:
    """The fastest division found that is right, its race, and a notice, if any."""
    prepared = built.prepared
    if prepared.arguments.device.type not in DEVICES or not _is_lost(race):
        return built, race, ""
    race = referee.race(built.module, careful=True)
    if not _is_lost(race):
        return built, race, ""

    ours, eager = format_time(race.ours.time_us), format_time(race.eager.time_us)
    verdict = f"The engine took {ours} a call, and eager PyTorch {eager}"
    arguments = prepared.arguments
    report = built.module._profile(arguments.args, arguments.kwargs, race.ours)
    if not loses(race.ours.time_us - report.rows()[LAUNCH], race.eager.time_us):
        return built, race, f"{verdict}. The host's time makes the difference."
    if prepared.scheme.choices:
        return built, race, f"{verdict}. It may be faster without quantize."
    if not prepared.options.fallback:
        return built, race, f"{verdict}. With fallback=True, what loses is left to PyTorch."
    best = built
    with contextlib.suppress(UnsupportedError):  # Some ops can be in no routine.
        for candidate in _candidates(built, race):
            again = referee.race(candidate.module, careful=True)
            is_better = loses(race.ratio * again.eager.time_us, again.ours.time_us)
            if is_better and is_right(candidate.module):
                best, race = candidate, again
            if not _is_lost(race):
                break
    if best is built:
        return built, race, f"{verdict}. Leaving parts to PyTorch was no faster."
    reasons = set(best.left.values()).difference(built.left.values())
    moved = [
        replace(x, reason="slower") for x in best.module.report.fallbacks if x.reason in reasons
    ]
    now = format_time(race.ours.time_us)
    return (
        best,
        race,
        f"{verdict}. So these run in PyTorch, and a call takes {now}.\n{listing(moved)}",
    )


def _is_lost(race: Race) -> bool:
    return loses(race.ours.time_us, race.eager.time_us)


def _candidates(built: Built, race: Race) -> Iterator[Built]:
    """With the parts that lose left to PyTorch, and then with everything."""
    prepared = built.prepared
    eager_times, left, is_pinned = _node_times(prepared), dict[fx.Node, str](), False
    for part in _parts(built, race):
        if _needs_strict_float32(part, prepared):
            is_pinned = True
            continue
        ours = sum(kernel.time_us or 0 for kernel in part.kernels)
        theirs = sum(eager_times[node] for node in part.nodes)
        if loses(ours, theirs):
            times = f"{format_time(ours)} in the engine, {format_time(theirs)} in PyTorch"
            left |= dict.fromkeys(part.nodes, f"slower: its part took {times}")
    if left:
        yield prepared.build(built.left | left)
    if not is_pinned:
        # As the model wrote them, since an op may be faster than what it decomposes to.
        ops = {x.target for x in prepared.exported.graph.nodes if isinstance(x.target, OpOverload)}
        options = replace(prepared.options, torch_executed_ops={"all": ops})
        state = list(prepared.traced.state.values())
        whole = prepare(prepared.exported, prepared.model, prepared.arguments, options, state)
        yield whole.build(dict.fromkeys(whole.traced.body, "slower: the engine lost as a whole"))


def _needs_strict_float32(part: _Part, prepared: Prepared) -> bool:
    """Whether PyTorch would round to TF32 what the user asked to have in float32."""
    allowed = TF32.of_pytorch()
    return prepared.options.precision == "fp32" and any(
        allowed.convolution if "convolution" in kernel.ops else allowed.matmul
        for kernel in part.kernels
        if any(op in kernel.ops for op in ("convolution", "matmul", "attention"))
        and prepared.arguments.device.type == "cuda"
    )


def _node_times(prepared: Prepared) -> dict[fx.Node, float]:
    times = stopwatch.laps(
        lambda mark: replay(prepared, lambda node, value: mark()), prepared.arguments.device
    )
    return dict(zip(prepared.traced.body, times, strict=True))


def _parts(built: Built, race: Race) -> list[_Part]:
    """The plan is built again, from the cache, with notes that name nodes rather than lines."""
    prepared, body = built.prepared, built.prepared.traced.body
    with sources_as_node_names(body):
        twin = prepared.build(built.left).module
    report = twin._profile(prepared.arguments.args, prepared.arguments.kwargs, race.ours)

    nodes, owners = {node.name: node for node in body}, dict[fx.Node, _Part]()
    for kernel in report.kernels:
        part = _Part({nodes[name] for name in kernel.sources if name in nodes}, [kernel])
        for other in {id(owners[x]): owners[x] for x in part.nodes & owners.keys()}.values():
            part = _Part(part.nodes | other.nodes, other.kernels + part.kernels)
        owners |= dict.fromkeys(part.nodes, part)
    # Views, and ops that a pass has absorbed, are in no note. They go with their users.
    in_engines = set(built.in_engines)
    for node in reversed(body):
        users = [owners.get(user) for user in node.users]
        is_free = node not in owners and node in in_engines
        if is_free and users and (user := users[0]) and all(each is user for each in users):
            user.nodes.add(node)
            owners[node] = user
    return list({id(part): part for part in owners.values()}.values())
