"""The host interface of epilogues: an op declares named, typed arguments, and an `Epilogue` binds tensors to them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import Tensor

from tileweld.kernels.common.activations import get_activation
from tileweld.kernels.common.views import try_view
from tileweld.planning.layouts import is_view

# In place of a tensor for one tile input: the GEMM supplies it from its second accumulator, `a @ b_up`.
SECOND_ACCUMULATOR = "accumulator"

type Binding = Tensor | str


class Kind(Enum):
    """How kernels load or store an argument. The comments give its shape for an output of shape [batch..., m, n]."""

    SCALAR = "scalar"  # one element
    ROW_VECTOR = "row vector"  # [n]
    COLUMN_VECTOR = "column vector"  # [batch..., m]
    TILE = "tile"  # [batch..., m, n]
    OUTPUT_TILE = "output tile"  # [batch..., m, n]
    ROW_SUM = "row sum"  # [batch..., m]: the sum over n
    COLUMN_SUM = "column sum"  # [n]: the sum over the batch and m


INPUT_KINDS = (Kind.SCALAR, Kind.ROW_VECTOR, Kind.COLUMN_VECTOR, Kind.TILE)  # in the order that kernels load them
OUTPUT_KINDS = (Kind.OUTPUT_TILE, Kind.ROW_SUM, Kind.COLUMN_SUM)
_ROW_INDEXED_KINDS = (Kind.COLUMN_VECTOR, Kind.ROW_SUM)
_MATRIX_KINDS = (Kind.TILE, Kind.OUTPUT_TILE, *_ROW_INDEXED_KINDS)


@dataclass(frozen=True, eq=False)
class EpilogueOp:
    """An elementwise device function and its arguments.

    `function(acc, *inputs, activation)` takes the inputs in the order of `arguments`, as float32 values that broadcast
    against the tile `acc`, or None where unbound. It returns a tuple of tiles: the main output, then one for each
    output of `arguments`. For a sum, that is the tile to reduce. The compiler removes unbound outputs.
    """

    stored_name: str  # in tuning keys
    function: Any
    arguments: Mapping[str, Kind] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    preserves_zeros: bool = False  # the tiles to reduce are zero where `acc` is, so column sums need no bounds mask

    def __post_init__(self) -> None:
        if reserved := sorted({"op", "activation", "out"} & self.arguments.keys()):
            raise ValueError(f"epilogue op {self.stored_name!r} declares the reserved argument name {reserved[0]!r}")
        if undeclared := sorted(set(self.required) - self.arguments.keys()):
            raise ValueError(f"epilogue op {self.stored_name!r} requires the undeclared argument {undeclared[0]!r}")
        expected, parameters = [*self.get_names(*INPUT_KINDS), "activation"], self.function.arg_names[1:]
        if parameters != expected:
            raise TypeError(f"the function of epilogue op {self.stored_name!r} takes {parameters}, expected {expected}")

    def get_names(self, *kinds: Kind) -> list[str]:
        """Return the names of the arguments of `kinds`, in the order of their declaration."""
        return [name for name, kind in self.arguments.items() if kind in kinds]


class Epilogue:
    """An op with its activation and the meta tensors bound to its arguments. None leaves an argument unbound."""

    def __init__(self, op: EpilogueOp, activation: str | None = None, /, **bindings: Binding | None) -> None:
        self.op, self.activation = op, activation
        bound = {name: binding for name, binding in bindings.items() if binding is not None}
        if unknown := [name for name in bindings if name not in op.arguments]:
            names = ", ".join(op.arguments) or "none"
            raise TypeError(f"epilogue {op.stored_name!r} has no argument {unknown[0]!r}; its arguments are: {names}")
        if missing := [name for name in op.required if name not in bound]:
            raise TypeError(f"epilogue {op.stored_name!r} requires the argument {missing[0]!r}")
        self.bindings = {name: bound[name] for name in op.arguments if name in bound}
        self.tensors = {name: binding for name, binding in self.bindings.items() if is_view(binding)}
        self.accumulator_name: str | None = None  # of the input that is bound to SECOND_ACCUMULATOR
        for name, binding in self.bindings.items():
            if is_view(binding):
                continue
            if binding != SECOND_ACCUMULATOR or op.arguments[name] is not Kind.TILE or self.accumulator_name:
                raise TypeError(f"argument {name!r} of epilogue {op.stored_name!r} must be a tensor, not {binding!r}")
            self.accumulator_name = name

    def bind(self, **bindings: Binding | None) -> "Epilogue":
        """Return a copy with these arguments replaced."""
        return Epilogue(self.op, self.activation, **(self.bindings | bindings))

    def get_tensors(self, *kinds: Kind) -> dict[str, Tensor]:
        """Return the tensors that are bound to arguments of `kinds`, by name."""
        return {name: view for name, view in self.tensors.items() if self.op.arguments[name] in kinds}

    def count_tensors(self, *kinds: Kind) -> int:
        return len(self.get_tensors(*kinds))

    def check_shapes(self, shape: Sequence[int], unpadded_n: int | None = None) -> None:
        """Raise ValueError unless each tensor fits an output of `shape`.

        If the output's rows are padded, row vectors may have `unpadded_n` elements, and load as zeros beyond that.
        """
        shape = tuple(shape)
        for name, view in self.tensors.items():
            kind, actual = self.op.arguments[name], tuple(view.shape)
            subject = f"{kind.value} {name!r} of epilogue {self.op.stored_name!r}"
            if kind is Kind.SCALAR:
                if view.numel() != 1:
                    raise ValueError(f"{subject} has shape {actual}, expected one element")
                continue
            expected = shape[:-1] if kind in _ROW_INDEXED_KINDS else shape if kind in _MATRIX_KINDS else shape[-1:]
            if actual != expected and (kind, actual) != (Kind.ROW_VECTOR, (unpadded_n,)):
                raise ValueError(f"{subject} has shape {actual}, expected {expected}")
            if kind is Kind.ROW_SUM and try_view(view, (-1,)) is None:
                raise ValueError(f"{subject} has strides {view.stride()}, which cannot be flattened without a copy")

    def get_matrices(self, n: int) -> list[Tensor]:
        """Return the tensors that are indexed by the output's batch and rows, as views with `n` columns.

        A caller reshapes them together with the output, and passes the results to `with_matrices`.
        """
        return [
            view[..., None].expand(*view.shape, n) if self.op.arguments[name] in _ROW_INDEXED_KINDS else view
            for name, view in self.get_tensors(*_MATRIX_KINDS).items()
        ]

    def with_matrices(self, matrices: Iterable[Any]) -> "Epilogue":
        pairs = zip(self.get_tensors(*_MATRIX_KINDS), matrices, strict=True)
        return self.bind(
            **{name: view[..., 0] if self.op.arguments[name] in _ROW_INDEXED_KINDS else view for name, view in pairs}
        )

    def get_output_paths(self) -> tuple[str, ...]:
        """Return the outputs' entries for `output_names` of a task whose field `epilogue` this is."""
        return tuple(f"epilogue.{name}" for name in self.get_tensors(*OUTPUT_KINDS))

    def get_kernels(self) -> tuple[Any, ...]:
        """Return the device functions that a tuned configuration depends on."""
        return self.op.function, get_activation(self.activation).function

    def _asdict(self) -> dict[str, Any]:
        """Return the fields for a task's tuning key, as a named tuple does."""
        return {"op": self.op.stored_name, "activation": self.activation, **self.bindings}
