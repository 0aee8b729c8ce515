"""Gives a kernel in Triton's interpreter the interface of a compiled one, so that both use the same launcher."""

from collections.abc import Iterator
from typing import Any

from tileweld.compat import triton_interpreter
from tileweld.compat.triton_compiler import ArgumentPath
from tileweld.runtime.compiler import CONSTEXPR, KernelSpecialization, make_tuple_like

_LAUNCH_PARAMETER_COUNT = 6  # the stream, the function handle, two metadata objects and two hooks


class InterpretedKernel:
    function = packed_metadata = None
    descriptor_formats = ()

    def __init__(self, kernel: Any, specialization: KernelSpecialization) -> None:
        if not triton_interpreter.is_interpreted_function(kernel):
            raise RuntimeError("TRITON_INTERPRET=1 must be set before Triton is first imported")
        self._kernel, self._specialization = kernel, specialization

    def run(self, x: int, y: int, z: int, *launch_arguments: Any) -> None:
        values = iter(launch_arguments[_LAUNCH_PARAMETER_COUNT:])
        arguments = self._unflatten_argument((), values, self._specialization.types)
        triton_interpreter.run_grid(self._kernel, (x, y, z), arguments)

    def _unflatten_argument(self, path: ArgumentPath, values: Iterator[int], argument_type: Any) -> Any:
        if argument_type == CONSTEXPR:
            return self._specialization.constants[path]
        if isinstance(argument_type, tuple):
            items = [self._unflatten_argument((*path, index), values, item) for index, item in enumerate(argument_type)]
            return make_tuple_like(argument_type, items)
        return triton_interpreter.make_scalar(next(values), argument_type)
