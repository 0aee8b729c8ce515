"""Private PyTorch and Triton APIs and version checks appear only in `tileweld.compat`."""

import ast
import re
from pathlib import Path

import pytest
import torch

import tileweld

pytestmark = pytest.mark.cpu

# An underscore name, a version, or a part of Triton that is not its language
_PRIVATE_NAME = re.compile(
    r"\._[^_]|\.__version__|\.torch_version|^triton\.(?!(language|experimental\.gluon|jit|OutOfResources)\b)"
)
_LIBRARIES = ("torch", "triton")
# The type of a variable is unknown, so these are matched by name, as attributes or strings.
_PRIVATE_MODULE_ATTRIBUTES = {name for name in vars(torch.nn.Module()) if name.startswith("_")}


def find_private_names(source):
    """Return the private names of the two libraries that `source` imports or accesses, through aliases too."""
    nodes, aliases, names = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                names.add(name)
                aliases[alias.asname or alias.name] = name
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.Constant(value=name) if name in _PRIVATE_MODULE_ATTRIBUTES:
                names.add(f"torch.nn.Module.{name}")
            case (
                ast.Attribute(value=owner, attr=attribute)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[owner, ast.Constant(value=attribute), *_]
                )
            ):
                root, *attributes = ast.unparse(owner).split(".")
                names.add(".".join([aliases.get(root, root), *attributes, attribute]))
    return sorted(name for name in names if name.split(".")[0] in _LIBRARIES and _PRIVATE_NAME.search(name))


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch.cuda._sleep(1)",
        "import torch._dynamo",
        "from torch._C import DispatchKey",
        "from torch.nn.modules import module as m; m._global_forward_hooks",
        "import torch; getattr(torch, '_C')",
        "import triton; triton.__version__",
        "import triton.language as tl; tl.core._unwrap_if_constexpr",
        "from triton.runtime import driver",
        "module._modules.values()",
        "block.linear._parameters['weight']",
        "module.__dict__['_parameters']",
    ],
)
def test_private_name_is_detected(source):
    assert find_private_names(source)


def test_private_apis_are_used_only_in_compat():
    root = Path(tileweld.__file__).parent
    paths = [path for path in root.rglob("*.py") if not path.is_relative_to(root / "compat")]
    assert paths
    names = {str(path.relative_to(root)): find_private_names(path.read_text(encoding="utf-8")) for path in paths}
    assert not {path: private_names for path, private_names in names.items() if private_names}
