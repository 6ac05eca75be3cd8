"""Notices writes to gradients and weights, through autograd's version counters."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import _tensors

# Tells a gradient from any other, and from itself after a write. It does not keep it alive.
Version = tuple["weakref.ref[Tensor]", int] | None


def version_of(gradient: Tensor | None) -> Version:
    return None if gradient is None else (weakref.ref(gradient), gradient._version)


def matches(version: Version, gradient: Tensor | None) -> bool:
    if version is None or gradient is None:
        return version is None and gradient is None
    return version[0]() is gradient and version[1] == gradient._version


def remove_hooks(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class _Gradient:
    """Tracks one parameter's gradient. A weak reference to the parameter breaks swap_tensors()."""

    __torch_unserializable__ = True  # Or saving the parameter would warn of this hook.

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self.forget()

    def forget(self) -> None:
        self._left: Version = None  # As the last backward pass left it.
        self._edited = False  # Before that pass.

    def is_edited(self) -> bool:
        parameter = self._parameter
        if self._left is None or (gradient := parameter.grad) is None:
            return False
        if _tensors.gradient_of(parameter) is not gradient or gradient.layout != torch.strided:
            return False
        # One that was zeroed has been dropped, which is right on one rank too.
        return self._edited if matches(self._left, gradient) else bool(gradient.any())

    def __call__(self, _: Tensor) -> None:
        """Before a backward pass adds to it."""
        self._edited = self.is_edited()

    def after_adding(self, parameter: Tensor) -> None:
        self._left = version_of(parameter.grad)


class GradientEdits:
    """Whether anything but the backward pass has written the gradients that it made."""

    def __init__(self) -> None:
        self._gradients: dict[int, _Gradient] = {}
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, remove_hooks, self._handles)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            is_number = parameter.is_floating_point() or parameter.is_complex()
            can_train = is_number and not parameter.is_inference()
            if id(parameter) in self._gradients or not can_train:
                continue
            gradient = self._gradients[id(parameter)] = _Gradient(parameter)
            # A frozen one takes no hook, but keeps those that it has for when it thaws.
            trains = parameter.requires_grad
            parameter.requires_grad_(True)
            self._handles += [
                parameter.register_hook(gradient),
                parameter.register_post_accumulate_grad_hook(gradient.after_adding),
            ]
            parameter.requires_grad_(trains)

    def any(self) -> bool:
        return any(gradient.is_edited() for gradient in self._gradients.values())

    def forget(self) -> None:
        for gradient in self._gradients.values():
            gradient.forget()


class WeightEdits:
    """Which weights have been written, or replaced, since they were alike on all ranks."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, int]] = {}

    def note_alike(self, parameters: Iterable[Tensor]) -> None:
        self._seen.update((id(p), _mark(p)) for p in parameters)

    def has_changed(self, parameter: Tensor) -> bool:
        seen = self._seen.get(id(parameter))
        if seen is None:
            return not parameter.requires_grad  # A new one that trains is broadcast anyway.
        return seen != _mark(parameter)


def _mark(parameter: Tensor) -> tuple[int, int]:
    """A tensor that was made in inference mode has no version."""
    return 0 if parameter.is_inference() else parameter._version, parameter.data_ptr()
