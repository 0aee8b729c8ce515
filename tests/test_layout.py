"""The package structure: import order, the absence of import cycles, and a test directory per package."""

import ast
import graphlib
from pathlib import Path

import pytest

import tileweld

pytestmark = pytest.mark.cpu

PACKAGE_ROOT = Path(tileweld.__file__).parent
# Each may import only itself and those before it.
LAYERS = [
    "sizes",
    "settings",
    "compat",
    "hardware",
    "planning",
    "runtime",
    "autotune",
    "kernels",
    "reference",
    "dispatch",
    "ops",
    "nn",
    "profiling",
    "generation",
    "patching",
    "cli",
]


@pytest.fixture(scope="module")
def module_trees():
    return {
        ".".join(path.relative_to(PACKAGE_ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text(encoding="utf-8")
        )
        for path in PACKAGE_ROOT.rglob("*.py")
    }


def iterate_imports(node, include_functions=True):
    """Yield the dotted name of everything that `node` imports, under `TYPE_CHECKING` too."""
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports must be absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif include_functions or not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from iterate_imports(child, include_functions)


def get_layer(name):
    return f"{name}.".split(".")[1]


def test_every_package_is_a_layer(module_trees):
    assert set(map(get_layer, module_trees)) == {"", "__main__", *LAYERS}


@pytest.mark.parametrize("layer", LAYERS[:-1])  # the command line uses the top-level package, as any user does
def test_layer_imports_only_lower_layers(module_trees, layer):
    allowed_layers = LAYERS[: LAYERS.index(layer) + 1]
    violations = [
        f"{module} imports {name}"
        for module, tree in module_trees.items()
        if get_layer(module) == layer
        for name in iterate_imports(tree)
        if name.split(".")[0] == "tileweld" and get_layer(name) not in allowed_layers
    ]
    assert not violations


def test_module_level_imports_have_no_cycle(module_trees):
    graph = {
        module: {name if name in module_trees else name.rpartition(".")[0] for name in iterate_imports(tree, False)}
        for module, tree in module_trees.items()
    }
    assert "tileweld.planning.task" in graph["tileweld.planning.plan"]
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError, which lists the cycle


def test_test_directories_mirror_packages():
    packages, test_packages = (
        {path.parent.name for path in root.glob(pattern)}
        for root, pattern in ((PACKAGE_ROOT, "*/__init__.py"), (Path(__file__).parent, "*/__init__.py"))
    )
    assert test_packages == {*packages, "bench", "contract"}
