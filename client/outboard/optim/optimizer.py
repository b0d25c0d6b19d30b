"""What all optimizers share: from a loss to gradients, and from those to one update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from outboard._src import modes, ops
from outboard._src.ops.arguments import TensorLike
from outboard._src.tensor import Tensor, apply, apply_many
from outboard._src.tracing.trace import current_trace
from outboard._src.workspace import Workspace
from outboard.optim import losses, precision
from outboard.optim.arguments import (
    Parameters,
    Settings,
    base_rate,
    require_range,
    settings_by_parameter,
)
from outboard.optim.clipping import clip_by_norm
from outboard.optim.schedules import Schedule
from outboard.optim.storage import Storage
from outboard_protocol.errors import InvalidArgumentError, quoted, suggestion

# These are built into each traced step, so an assignment would silently change nothing.
_FIXED_ARGUMENTS = frozenset(
    {"momentum", "nesterov", "betas", "eps", "weight_decay"}
    | {"schedule", "max_grad_norm", "accumulate"}
)


class Count(NamedTuple):
    """The number of the update that a parameter is about to have, from 1."""

    of_all: Tensor  # a float64 for each parameter
    place: int | slice  # A slice is quicker, and broadcasts to any parameter but a scalar.

    def map(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply an elementwise function to the number. It is computed once for all parameters."""
        return function(self.of_all)[self.place]


class Update(NamedTuple):
    """All that one parameter's next value depends on. Tensors have at least 32 bits."""

    value: Tensor
    gradient: Tensor
    moments: list[Tensor]
    lr: Tensor  # in float64
    settings: Settings
    number: Count | None  # how many updates the parameter has had, this one included


class _Gradients(NamedTuple):
    """The gradients that an update would apply, by parameter."""

    values: dict[str, Tensor]
    is_present: dict[str, Tensor]  # false where the loss does not depend on the parameter
    is_due: TensorLike = True  # false while they are still being accumulated


class Optimizer:
    """Updates the blobs that `parameters` names, inside a function or eagerly.

    Each parameter's moments are the blobs "PARAMETER/NAME.moment". If the workspace already has the
    state of this optimizer, training goes on from there.
    """

    _counts_updates: ClassVar[bool] = False

    def __init__(
        self,
        ws: Workspace,
        parameters: Parameters,
        defaults: Settings,
        *,
        schedule: Schedule | None = None,
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        name: str | None = None,
    ) -> None:
        if not isinstance(accumulate, int | np.integer) or accumulate < 1:
            raise InvalidArgumentError(f"accumulate must be 1 or more calls, not {accumulate!r}")
        self._settings = settings_by_parameter(parameters, defaults)
        self.parameters = list(self._settings)
        self._ws, self._given_lr = ws, base_rate(self._settings, defaults)
        self._schedule, self._max_grad_norm, self._accumulate = schedule, max_grad_norm, accumulate
        self._storage = Storage(
            ws,
            name or type(self).__name__.lower(),
            self._given_lr,
            {name: self._moments(settings) for name, settings in self._settings.items()},
            counts_updates=self._counts_updates,
            accumulates=accumulate > 1,
        )
        self.resumed = self._storage.resumed
        # As functions, these take one round trip when they are used eagerly.
        self._step_function = ws.function(self._step)
        self._unscale_function = ws.function(self._unscale)
        self._rate_function = ws.function(self._rate)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_ARGUMENTS:
            raise AttributeError(f"{name} cannot be set; build the optimizer again with {name}=")
        super().__setattr__(name, value)

    @property
    def lr(self) -> Any:
        """The learning rate. Setting it reaches traced functions too, and compiles nothing."""
        return self._read("lr")

    @lr.setter
    def lr(self, rate: Any) -> None:
        self._storage.require_current()
        if current_trace():
            rate = rate if isinstance(rate, Tensor) else np.float64(require_range("lr", rate))
            self._ws[self._blob("lr")] = ops.astype(rate, np.float64).reshape(()).detach()
        else:
            self._ws.feed(self._blob("lr"), np.array(require_range("lr", rate), np.float64))

    @property
    def effective_lr(self) -> Any:
        """`lr` times the schedule's factor for the next update. In a function, it is a tensor."""
        rate = self._rate_function(None)
        return rate if current_trace() else float(rate)

    @property
    def steps(self) -> Any:
        """The number of updates so far, including those of earlier runs of the script."""
        return self._read("steps")

    @property
    def loss_scale(self) -> float:
        """The factor on a loss that was computed under float16 autocast."""
        scale = self._ws.fetch(self._blob("loss_scale"))
        return float(scale) if scale.size else precision.INITIAL_SCALE

    @property
    def skipped_steps(self) -> int:
        """The number of updates that were skipped because their scaled gradients overflowed."""
        return int(self._ws.fetch(self._blob("skipped_steps")))

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """Return the gradients of a scalar loss, by name, for the parameters that it uses."""
        # A scale that overflows makes NaNs of its own, which `find_nans` must not report.
        if modes.current_modes.get().find_nans or not losses.used_float16_autocast(loss):
            return losses.gradients_of(self._ws, loss, self.parameters)
        scale = self._storage.loss_scale()
        gradients = losses.gradients_of(self._ws, losses.scaled(loss, scale), self.parameters)
        return self._unscale_function(gradients, scale)

    def apply(self, gradients: Mapping[str, TensorLike], lr: TensorLike = None) -> None:
        """Update the parameters, all or nothing. One that has no gradient stays as it is.

        `lr` replaces the optimizer's learning rate for this update only.
        """
        for name in gradients.keys() - self._settings.keys():
            hint = suggestion(str(name), self.parameters)
            raise InvalidArgumentError(f"the optimizer has no parameter {quoted(str(name))}{hint}")
        given = {n: gradients[n] for n in self.parameters if gradients.get(n) is not None}
        # Eagerly, recording history would split the update into several calls. In a function, it is
        # enough that the results are detached.
        with modes.changed(tracks_gradients=current_trace() is not None):
            self._step_function(given, lr)

    def minimize(self, loss: Tensor, lr: TensorLike = None) -> None:
        """Compute the gradients of a scalar loss, and update the parameters with them."""
        self.apply(self.gradients(loss), lr)

    def _moments(self, settings: Settings) -> Sequence[str]:
        """Return the names of the moments that a parameter with these settings has."""
        raise NotImplementedError

    def _updated(self, update: Update) -> tuple[Tensor, list[Tensor]]:
        """Return a parameter's new value and moments."""
        raise NotImplementedError

    def _blob(self, part: str, parameter: str | None = None) -> str:
        return self._storage.record.blob(part, parameter)

    def _read(self, part: str) -> Any:
        """Return a stored number. In a function it is a tensor, which every call reads anew."""
        blob = self._blob(part)
        return self._ws[blob] if current_trace() else self._ws.fetch(blob).item()

    def _rate(self, lr: TensorLike) -> Tensor:
        rate = ops.astype(self._ws[self._blob("lr")] if lr is None else lr, np.float64)
        if self._schedule:
            rate = rate * self._schedule(self._ws[self._blob("steps")].astype(np.float64))
        return rate

    def _unscale(self, gradients: dict[str, Tensor], scale: Tensor) -> dict[str, Tensor]:
        return {name: precision.unscaled(gradient, scale) for name, gradient in gradients.items()}

    def _step(self, given: dict[str, TensorLike], lr: TensorLike) -> None:
        """Trace one update. Conditions select values and never branch, so it is one program.

        The server drops the conditions that are constant, as they all are in a plain update.
        """
        self._storage.check()
        ws = self._ws
        gradients = self._prepared(given)
        if self._accumulate > 1:
            gradients = self._accumulated(gradients)
        takes_step = self._unless_overflowed(gradients)
        values = gradients.values
        if self._max_grad_norm is not None:
            values = clip_by_norm(values, self._max_grad_norm)

        rate = self._rate(lr)
        upcoming = self._upcoming() if self._counts_updates else {}
        is_updated = {name: gradients.is_present[name] & takes_step for name in values}
        for name, gradient in values.items():
            for blob, new in self._new_state(name, gradient, rate, upcoming.get(name)).items():
                ws[blob] = ops.where(is_updated[name], new, ws[blob]).detach()
        if self._counts_updates:
            self._count_missed(takes_step, is_updated)
        ws[self._blob("steps")] += takes_step

    def _upcoming(self) -> dict[str, Count]:
        updates = self._ws[self._blob("steps")] - self._ws[self._blob("missed")]
        numbers = updates.astype(np.float64) + 1
        return {
            name: Count(numbers, slice(at, at + 1) if self._storage.specs[name].shape else at)
            for at, name in enumerate(self._storage.record.parameters)
        }

    def _count_missed(self, takes_step: TensorLike, is_updated: Mapping[str, Tensor]) -> None:
        names, blob = self._storage.record.parameters, self._blob("missed")
        misses = takes_step & ~ops.stack([is_updated.get(name, False) for name in names])
        self._ws[blob] = ops.where(misses.any(), self._ws[blob] + misses, self._ws[blob])

    def _prepared(self, given: dict[str, TensorLike]) -> _Gradients:
        values = {}
        for name, gradient in given.items():
            dtype, shape = self._storage.specs[name]
            wide = ops.astype(gradient, precision.wide_dtype(dtype))
            values[name] = ops.broadcast_to(wide, shape)
        flags = apply_many("outboard.GradientsPresent", len(values), *values.values())
        return _Gradients(values, dict(zip(values, flags, strict=True)))

    def _accumulated(self, new: _Gradients) -> _Gradients:
        """Add to the stored sums, and return their means. They restart when an update is due."""
        ws = self._ws
        calls = ws[self._blob("accumulated")] + 1
        is_due = calls >= self._accumulate
        ws[self._blob("accumulated")] = ops.where(is_due, 0, calls)
        means, is_present = {}, {}
        for name in self.parameters:
            sum_blob, flag_blob = self._blob("gradient_sum", name), self._blob("has_gradient", name)
            total, is_present[name] = ws[sum_blob], ws[flag_blob]
            if name in new.values:
                total = total + new.values[name]
                is_present[name] = is_present[name] | new.is_present[name]
            means[name] = total / precision.cast_like(calls, total)
            ws[sum_blob] = ops.where(is_due, 0, total).detach()
            ws[flag_blob] = is_present[name] & ~is_due
        return _Gradients(means, is_present, is_due)

    def _unless_overflowed(self, gradients: _Gradients) -> TensorLike:
        """Return whether an update is due and, if losses are scaled, its gradients are finite.

        This also adapts the scale. Until a loss is scaled, the scale is empty and the server drops
        the check.
        """
        ws, is_due = self._ws, gradients.is_due
        is_checked = ops.where(apply("Size", ws[self._blob("loss_scale")]) > 0, is_due, False)
        sums = [gradient.sum() for gradient in gradients.values.values()]
        is_finite = ops.isfinite(ops.stack([0.0, *sums]).sum())
        blobs = [self._blob(part) for part in ("loss_scale", "finite_streak", "skipped_steps")]
        scale, streak, skipped = (ws[blob] for blob in blobs)
        adapted = *precision.next_scale(scale, streak, is_finite), skipped + ~is_finite
        for blob, new in zip(blobs, adapted, strict=True):
            ws[blob] = ops.where(is_checked, new, ws[blob])
        return ops.where(is_checked, is_finite, is_due)

    def _new_state(
        self, name: str, gradient: Tensor, rate: Tensor, count: Count | None
    ) -> dict[str, Tensor]:
        """Return the values that an update would give a parameter and its blobs."""
        ws, settings = self._ws, self._settings[name]
        if settings["lr"] != self._given_lr:
            rate = rate * (settings["lr"] / self._given_lr)
        master = self._blob("master", name) if self._storage.has_master(name) else None
        value = precision.master_weight(ws[master], ws[name]) if master else ws[name]
        value = precision.cast_like(value, gradient)
        blobs = [self._blob(moment, name) for moment in self._moments(settings)]
        update = Update(value, gradient, [ws[blob] for blob in blobs], rate, settings, count)
        value, moments = self._updated(update)
        state = {name: precision.cast_like(value, ws[name])}
        state.update(zip(blobs, moments, strict=True))
        return state | {master: value} if master else state
