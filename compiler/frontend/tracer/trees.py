"""Arguments and results may be tuples, lists and dicts of tensors, nested to any depth."""

from collections.abc import Callable
from typing import Any


def map_tree(function: Callable[[str, Any], Any], tree: Any, name: str = "") -> Any:
    """The same nesting of `function(name, leaf)`. Each level adds its key to the name: `weights.0`."""

    def child(key: object, item: Any) -> Any:
        return map_tree(function, item, f"{name}.{key}" if name else str(key))

    if isinstance(tree, dict):
        return {key: child(key, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*map(child, tree._fields, tree))
    if isinstance(tree, tuple | list):
        return (tuple if isinstance(tree, tuple) else list)(child(*pair) for pair in enumerate(tree))
    return function(name, tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tree(lambda _, leaf: found.append(leaf), tree)
    return found
