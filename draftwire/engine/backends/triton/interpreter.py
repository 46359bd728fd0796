"""Repairs to Triton's interpreter, which runs the kernels on the CPU when TRITON_INTERPRET=1."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_INSTRUCTION_DEPTH = 16  # the inputs that a tensor core adds to a sum at once, whatever the tile


def repair_interpreter() -> None:
    _round_as_a_gpu_does()
    _keep_truth_values()
    _patch_the_language_once()
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # it computes the checks, and ignores them


def _round_as_a_gpu_does() -> None:
    """As it comes, it miscomputes bfloat16, and its products go through BLAS, which rounds a row by its place."""
    cast, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op

    def convert(builder: Any, values: Any, to: Any) -> Any:
        if to.scalar != tl.bfloat16:
            return cast(builder, _widened(values), to)
        return TensorHandle(torch.tensor(_widened(values).data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
        rows, columns = (np.ascontiguousarray(_widened(each).data, np.float32) for each in (left, right))
        sums = total.data
        for start in range(0, len(columns), _INSTRUCTION_DEPTH):
            inputs = slice(start, start + _INSTRUCTION_DEPTH)
            sums = sums + np.einsum("rk,kc->rc", rows[:, inputs], columns[inputs])
        return TensorHandle(sums, tl.float32)

    def combine(builder: Any, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return binary(builder, left, right, operation)
        return convert(builder, binary(builder, _widened(left), _widened(right), operation), tl.bfloat16)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op = convert, dot, combine


def _widened(values: Any) -> Any:
    if values.dtype.scalar != tl.bfloat16:
        return values
    return TensorHandle((values.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _keep_truth_values() -> None:
    """As it comes, a comparison of two scalars gets their type when it is spread over a tile."""
    splat = InterpreterBuilder.create_splat

    def spread(builder: Any, kind: Any, scalar: Any) -> Any:
        return splat(builder, kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == np.bool_ else scalar)

    InterpreterBuilder.create_splat = spread


def _patch_the_language_once() -> None:
    """It does so at every call, which takes most of its time. A process that interprets never needs the original."""
    patch = interpreter._patch_lang
    patched: set[str] = set()

    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()  # Triton 3.6's fails on NumPy 2.4
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
