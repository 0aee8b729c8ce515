"""Symbolic sizes, with which the planner runs once for a whole range of shapes.

A `Symbol` has a hint, its value in the call being planned. Arithmetic on it is recorded. A comparison, or a conversion
to `int`, uses the hint and records a guard. For any sizes that pass all guards, the planner would take the same
branches, so evaluating the recorded arithmetic gives their plan. PyTorch's SymInt is not used, because
its views need fake tensors and its arithmetic goes through SymPy.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

_VARIABLE_NAME = re.compile(r"\bv\d+\b")
_NEGATED_COMPARISONS = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}


@dataclass(eq=False)
class _Variable:
    index: int
    expression: str | None  # None for a parameter
    minimum: float = -math.inf
    maximum: float = math.inf
    excluded_values: set[int] = field(default_factory=set)
    other_guards: dict[str, None] = field(default_factory=dict)  # an ordered set

    @property
    def name(self) -> str:
        return f"v{self.index}"

    def restrict(self, comparison: str, bound: int) -> None:
        """Record that this integer variable satisfies `comparison` with `bound`."""
        if comparison == "!=":
            self.excluded_values.add(bound)
        if comparison in (">", ">=", "=="):
            self.minimum = max(self.minimum, bound + (comparison == ">"))
        if comparison in ("<", "<=", "=="):
            self.maximum = min(self.maximum, bound - (comparison == "<"))

    def format_guards(self) -> Iterator[str]:
        if self.minimum == self.maximum:
            yield f"{self.name} == {self.minimum}"
        else:
            if self.minimum > -math.inf:
                yield f"{self.name} >= {self.minimum}"
            if self.maximum < math.inf:
                yield f"{self.name} <= {self.maximum}"
            excluded = (value for value in self.excluded_values if self.minimum <= value <= self.maximum)
            yield from (f"{self.name} != {value}" for value in excluded)
        yield from self.other_guards


class SizeTrace:
    """The arithmetic and the guards of one run of the planner."""

    def __init__(self) -> None:
        self._variables: list[_Variable] = []
        self._variables_by_expression: dict[str, _Variable] = {}

    def add_parameter(self, hint: int) -> "Symbol":
        self._variables.append(_Variable(len(self._variables), None))
        return Symbol(self, self._variables[-1], hint)

    def add_expression(self, expression: str, hint: float) -> "Symbol":
        if expression not in self._variables_by_expression:
            self._variables.append(_Variable(len(self._variables), expression))
            self._variables_by_expression[expression] = self._variables[-1]
        return Symbol(self, self._variables_by_expression[expression], hint)

    def format_function(self, name: str, body: list[str]) -> str:
        """Return the source of a function of the parameters, which returns None if a guard fails and else runs `body`.

        Each guard directly follows its variable, so no expression sees a value that the planner would have excluded.
        """
        used_names = set(_VARIABLE_NAME.findall("\n".join(body)))
        reversed_lines = []
        for variable in reversed(self._variables):
            if condition := " and ".join(variable.format_guards()):
                reversed_lines.append(f"if not ({condition}): return None")
                used_names.update(_VARIABLE_NAME.findall(condition))
            if variable.expression is not None and variable.name in used_names:
                reversed_lines.append(f"{variable.name} = {variable.expression}")
                used_names.update(_VARIABLE_NAME.findall(variable.expression))
        parameters = ", ".join(variable.name for variable in self._variables if variable.expression is None)
        return "\n    ".join([f"def {name}({parameters}):", *reversed(reversed_lines), *body])


def get_hint(value: Any) -> Any:
    """Return the hint of a Symbol, without a guard, and any other value unchanged."""
    return value.hint if isinstance(value, Symbol) else value


def _format_operand(value: Any) -> str:
    return "float('inf')" if isinstance(value, float) and value == math.inf else repr(value)


def _define_arithmetic(token: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Return a binary operator's method and its reflected method."""

    def apply(symbol: "Symbol", left: Any, right: Any) -> Any:
        if not isinstance(left, int | float | Symbol) or not isinstance(right, int | float | Symbol):
            return NotImplemented
        hint = function(get_hint(left), get_hint(right))
        if token in "+*" and not isinstance(left, Symbol):
            left, right = right, left
        if isinstance(right, int) and isinstance(hint, int):
            if right == _RIGHT_IDENTITIES.get(token):
                return symbol.with_hint(hint)
            if (token, right) in (("*", 0), ("%", 1)):
                return 0
        return symbol.trace.add_expression(f"{_format_operand(left)} {token} {_format_operand(right)}", hint)

    return (lambda self, other: apply(self, self, other)), (lambda self, other: apply(self, other, self))


def _define_comparison(token: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: "Symbol", other: Any) -> bool:
        if not isinstance(other, int | float | Symbol):
            return NotImplemented  # type: ignore[no-any-return]
        result = function(self.hint, get_hint(other))
        comparison = token if result else _NEGATED_COMPARISONS[token]
        if isinstance(self.hint, int) and isinstance(other, int):
            self.variable.restrict(comparison, int(other))
        elif not isinstance(other, Symbol) or other.variable is not self.variable:
            is_other_later = isinstance(other, Symbol) and other.variable.index > self.variable.index
            variable = other.variable if is_other_later else self.variable  # type: ignore[union-attr]
            variable.other_guards[f"{self!r} {comparison} {_format_operand(other)}"] = None
        return result

    return compare


class Symbol:
    """An integer or float that depends on the sizes of a call. `repr` gives its name in generated code.

    It is neither an `int` nor hashable, because native code could then read the hint without a guard.
    """

    __slots__ = ("hint", "trace", "variable")

    def __init__(self, trace: SizeTrace, variable: _Variable, hint: Any) -> None:
        self.trace, self.variable, self.hint = trace, variable, hint

    __add__, __radd__ = _define_arithmetic("+", operator.add)
    __sub__, __rsub__ = _define_arithmetic("-", operator.sub)
    __mul__, __rmul__ = _define_arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _define_arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _define_arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _define_arithmetic("%", operator.mod)
    __lt__ = _define_comparison("<", operator.lt)
    __le__ = _define_comparison("<=", operator.le)
    __gt__ = _define_comparison(">", operator.gt)
    __ge__ = _define_comparison(">=", operator.ge)
    __eq__ = _define_comparison("==", operator.eq)
    __ne__ = _define_comparison("!=", operator.ne)
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> "Symbol":
        return self.trace.add_expression(f"-{self!r}", -self.hint)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.specialize())

    def __float__(self) -> float:
        return float(self.specialize())

    def __str__(self) -> str:
        return str(self.specialize())

    def __repr__(self) -> str:
        return self.variable.name

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if function not in (torch.sym_min, torch.sym_max):
            return NotImplemented
        return get_minimum(*args) if function is torch.sym_min else get_maximum(*args)

    def specialize(self) -> Any:
        """Return the hint, and guard on it."""
        self.__eq__(self.hint)
        return self.hint

    def with_hint(self, hint: Any) -> "Symbol":
        """Return the same variable with an equal hint of another type."""
        return Symbol(self.trace, self.variable, hint)

    def bit_length(self) -> int:
        """Guard on the range of values that have the hint's bit length."""
        length: int = self.hint.bit_length()
        if self < 0:
            return (-self).bit_length()
        self.variable.restrict(">=", (1 << length) // 2)
        self.variable.restrict("<", 1 << length)
        return length


def get_minimum(left: Any, right: Any) -> Any:
    """`min` of two integers. Unlike the built-in function, it adds no guard, so one plan serves both cases."""
    return _select_operand("<", left, right, min(get_hint(left), get_hint(right)))


def get_maximum(left: Any, right: Any) -> Any:
    """`max` of two integers, without a guard."""
    return _select_operand(">", left, right, max(get_hint(left), get_hint(right)))


def _select_operand(comparison: str, left: Any, right: Any, hint: int) -> Any:
    if not isinstance(symbol := left if isinstance(left, Symbol) else right, Symbol):
        return hint
    return symbol.trace.add_expression(f"{left!r} if {left!r} {comparison} {right!r} else {right!r}", hint)
