"""Hashes a function's source, so that a rule runs only on the code that it was written for."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from tileweld.compat.transformers_internals import unwrap_hub_function

# Decorators from these modules only rename arguments, checkpoint, convert the output type or allow Hub kernels.
# Any other decorator may change the result.
_KNOWN_DECORATOR_MODULES = (
    "transformers.utils.deprecation",
    "transformers.utils.generic",
    "transformers.modeling_layers",
    "kernels.",
)
_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "ctx", "kind", "type_comment", "exc")
# Variables that transformers renamed between versions.
_CANONICAL_NAMES = {
    "past_key_values": "cache",
    "curr_past_key_values": "curr_cache",
    "current_past_key_values": "current_cache",
}


def unwrap_known_decorators(function: Any) -> Any:
    """Return the function under transformers' known decorators, or None for any other wrapper or callable."""
    function = unwrap_hub_function(function)
    while hasattr(function, "__wrapped__"):
        if not _is_known_wrapper(function):
            return None
        function = function.__wrapped__
    return function if inspect.isfunction(function) else None


def _is_known_wrapper(function: Any) -> bool:
    return inspect.isfunction(function) and function.__globals__.get("__name__", "").startswith(
        _KNOWN_DECORATOR_MODULES
    )


def compute_fingerprint(*functions: Any) -> str | None:
    """Hash the ASTs of `functions`, or return None if a source is unavailable.

    Comments, docstrings, annotations, exception messages and formatting do not affect the hash.
    """
    try:
        trees = [
            ast.parse(textwrap.dedent(inspect.getsource(unwrap_known_decorators(function)))) for function in functions
        ]
    except (OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(" ".join(_serialize_ast(trees)).encode()).hexdigest()[:10]


def _serialize_ast(node: Any) -> Iterator[str]:
    """Yield the tokens of an AST. Unlike `ast.dump`, the result does not depend on the Python version."""
    if isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _serialize_ast(item)
    elif isinstance(node, ast.AST):
        yield f"({type(node).__name__}"
        for field, value in ast.iter_fields(node):
            if field not in _IGNORED_FIELDS and value is not None and value != []:
                yield field
                yield from _serialize_ast(value)
        yield ")"
    else:
        yield repr(_CANONICAL_NAMES.get(node, node))
