"""What the layers' inputs are like, over the calls of `calibration`."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn

from cupola.base.torch_private import OpOverload, TorchDispatchMode, pytree
from cupola.build.build import Prepared
from cupola.capture.export import TURN
from cupola.capture.isolation import export_settings, trial_run
from cupola.capture.refusals import brief
from cupola.errors import InputError
from cupola.lower.registry import aten
from cupola.quantize.calls import Call, Inputs
from cupola.quantize.layers import Siblings, form_of
from cupola.verify.replay import replay

_SAMPLED_ELEMENTS, _FEWEST_SAMPLED_ROWS = 2**18, 128
_SIGNS = 16  # Along each side of the weights.
_PLAIN = (Tensor, nn.Parameter)


class Statistics:
    """Of one tensor's rows, which are its vectors of channels.

    Attributes:
        low, high: Each channel's extremes, over all the `rows`.
        sample: Some rows, at random.
    """

    low: Tensor
    high: Tensor
    sample: Tensor

    def __init__(self) -> None:
        self.rows = 0
        self._generator = torch.Generator().manual_seed(0)

    def add(self, x: Tensor, axis: int) -> None:
        if not x.numel():
            return
        x = x.movedim(axis, -1).unsqueeze(0)
        axes, rows = list(range(x.dim() - 1)), x.shape[:-1].numel()
        low, high = x.amin(axes).float(), x.amax(axes).float()
        most = max(_SAMPLED_ELEMENTS // x.shape[-1], _FEWEST_SAMPLED_ROWS)
        fresh = min(rows, max(most * rows // (self.rows + rows), 1))
        places = self._draw(rows, fresh).to(x.device)
        sample = x[torch.unravel_index(places, x.shape[:-1])]
        if self.rows:
            low, high = low.minimum(self.low), high.maximum(self.high)
            kept = self._draw(len(self.sample), most - fresh).to(x.device)
            sample = torch.cat([self.sample[kept], sample.to(self.sample.dtype)])
        self.low, self.high, self.sample, self.rows = low, high, sample, self.rows + rows

    def is_usable(self) -> bool:
        """Whether the values were finite, and not all zero."""
        return self.rows > 0 and 0 < float(self.high.maximum(-self.low).max()) < math.inf

    def _draw(self, total: int, count: int) -> Tensor:
        if total <= count * 4:
            return torch.randperm(total, generator=self._generator, device="cpu")[:count]
        return torch.randint(total, [count], generator=self._generator, device="cpu")


# By the name of some layers' weights, or by their `signs`.
Observed = dict[Hashable, Statistics]


def signs(weights: Tensor) -> Hashable:
    """Tells a layer by its upright weights, in any copy and any dtype."""
    rows, columns = (max(size // _SIGNS, 1) for size in weights.shape[:2])
    return tuple(weights.shape), *weights[::rows, ::columns].signbit().flatten().tolist()


@contextmanager
def blamed_on(call: Call | None) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if call is None:
            raise InputError(f"the model itself fails on these inputs: {error}") from error
        call.refuse(f"the model fails on it: {brief(error)}")


def observe_program(
    prepared: Prepared, layers: Sequence[Siblings], inputs: Inputs, observed: Observed
) -> None:
    first_readers = {next(iter(each.layers)): each for each in layers}

    def see(node: fx.Node, args: Any) -> Any:
        if siblings := first_readers.get(node):
            statistics = observed.setdefault(siblings.name, Statistics())
            statistics.add(args[siblings.form.input], siblings.axis)
        return args

    with blamed_on(inputs.call):
        replay(prepared, lambda node, value: None, inputs.for_program(prepared), see)


def observe_model(
    model: nn.Module, calls: Iterable[Call], run: Callable[..., object] | None = None
) -> Observed:
    """For a model that is compiled in parts, whose inputs are not the calls' own.

    `run` makes a call, if the model itself is not to take it. The model is left as it was.
    """
    weights = [*model.parameters(), *model.buffers()]
    if not weights:
        return {}
    device = weights[0].device
    dtype = next((x.dtype for x in weights if x.is_floating_point()), None)
    observer = _Observer(weights)

    def placed(x: Tensor) -> Tensor:
        return x.to(device, dtype if x.is_floating_point() else None, copy=True)

    for call in calls:
        try:
            inspect.signature(run or model.forward).bind(*call.args, **call.kwargs)
        except TypeError:
            call = call.without_labels()
        args, kwargs = pytree.tree_map_only(Tensor, placed, (call.args, call.kwargs))
        with TURN, _isolated(model, device), blamed_on(call), observer:
            (run or model)(*args, **kwargs)
    return dict(observer.observed)


@contextmanager
def _isolated(model: nn.Module, device: torch.device) -> Iterator[None]:
    """With the layers that export would find, which inference mode shows a mode whole."""
    kept = [(x, x.clone()) for x in model.buffers()]
    try:
        with trial_run(model, device), export_settings(), torch.inference_mode():
            yield
    finally:
        for tensor, values in kept:
            tensor.data.copy_(values)


class _Observer(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observed: Observed = defaultdict(Statistics)
        self._stored = {x.untyped_storage().data_ptr() for x in weights if type(x) in _PLAIN}

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        form = form_of(op, args)
        if form and type(w := args[form.input + 1]) in _PLAIN and w.dim() > 1:
            # The second factor of a bare product is as often an activation.
            is_bare = op in (aten.matmul.default, aten.mm.default)
            if not is_bare or w.untyped_storage().data_ptr() in self._stored:
                self.observed[signs(form.upright(w))].add(args[form.input], form.axis(w))
        return op(*args, **kwargs or {})
