"""Holds the tiles that the user set against PyPTO's documented rule for prelu."""

from ascforge.ir.dtypes import DType
from ascforge.ir.errors import AscforgeError
from ascforge.ir.graph import Graph
from ascforge.ir.target import BLOCK_BYTES, RESERVED_UB_BYTES, Target


def check_tiles(graph: Graph, target: Target) -> None:
    """A 2-D prelu tile [a, b] needs `a * b * sizeof(dtype) + b / 8 + 8 KiB < UB`, UB being the physical size.

    The rule leaves out the output, the weight and double buffers, so the tiler may still split a tile.
    """
    capacity = target.arch.physical_ub_bytes
    for node in graph.nodes:
        tile = node.origin.tile
        if node.op == node.origin.op == "prelu" and tile and len(tile) == 2:
            rows, columns = tile
            needed = _needed(rows, columns, node.dtype)
            if needed >= capacity:
                fitting = ", ".join(map(str, _largest_within(rows, columns, node.dtype, capacity)))
                raise AscforgeError(
                    f"the {node.dtype} tile [{rows}, {columns}] needs {rows}*{columns}*{node.dtype.size} + "
                    f"{columns}/8 + {RESERVED_UB_BYTES} = {needed} bytes, which must be below the {capacity} "
                    f"bytes of UB on {target.name}; [{fitting}] fits, so use set_vec_tile_shapes({fitting})",
                    f"{node.origin.where}: prelu",
                )


def _needed(rows: int, columns: int, dtype: DType) -> int:
    return rows * columns * dtype.size + columns // 8 + RESERVED_UB_BYTES


def _largest_within(rows: int, columns: int, dtype: DType, capacity: int) -> tuple[int, int]:
    """Gives up rows first, because long rows make long copies."""
    while _needed(1, columns, dtype) >= capacity:
        columns = min(columns - 1, capacity) // BLOCK_BYTES * BLOCK_BYTES
    return min(rows, (capacity - 1 - _needed(0, columns, dtype)) // (columns * dtype.size)), columns
