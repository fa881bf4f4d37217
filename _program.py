"""A compiled model, as the Python API hands it out."""

import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascforge._arrays import Arrays
from ascforge._backends import check_memory, choose_backend, launch_all
from ascforge._inputs import as_arrays, fit_inputs
from ascforge._options import Options
from ascforge.ir.dtypes import Array
from ascforge.ir.program import LoweredProgram
from ascforge.runtime.launch import collect_outputs
from ascforge.runtime.reference import run_graph

if TYPE_CHECKING:
    from ascforge.codegen.manifest import KernelInfo


class Program:
    """The kernels of one model, for one target and one set of shapes. Only `compile` makes one."""

    def __init__(self, lowered: LoweredProgram, options: Options | None = None) -> None:
        self._lowered = lowered
        self._options = options or Options()

    @cached_property
    def kernels(self) -> "tuple[KernelInfo, ...]":
        """In launch order, each with its AscendC `source` and the figures of the manifest."""
        from ascforge.codegen.manifest import describe_kernels

        return describe_kernels(self._lowered)

    def run(self, inputs: Mapping[str, Any], backend: str = "sim") -> dict[str, Array]:
        """The outputs, under the model's names and in its order. `backend` is sim, host or reference."""
        model, backend = self._lowered.model, choose_backend(backend)
        check_memory(model)
        notes: list[str] = []
        arrays = fit_inputs(model, Arrays(as_arrays(inputs, "inputs")), notes)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        if backend == "reference":
            return run_graph(model, arrays)
        return collect_outputs(self._lowered, launch_all(self._lowered, arrays, backend))

    def save(self, folder: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes a build folder. Files that were edited by hand are overwritten only with `force`."""
        from ascforge._build_folder import build_files, save_folder

        save_folder(Path(folder), build_files(self._lowered, self._options.recorded()), force=force)

    def __repr__(self) -> str:
        lowered, count = self._lowered, len(self._lowered.kernels)
        return (
            f"<Program {lowered.model.name!r} for {lowered.target.name}: {count} kernel{'s' * (count != 1)}>"
        )
