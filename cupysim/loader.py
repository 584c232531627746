"""A module on one device: its variables, and its kernels as translated once and kept in the cache."""

import functools
import hashlib
import pickle
import re
import zlib
from pathlib import Path

import numpy as np

from . import memory, native, ptx, tracing
from .cache import cached_file
from .errors import PtxError
from .lower import lower
from .program import Translation

# A translation holds for one version of the translator and one build of the machine.
_VERSION = hashlib.sha256(
    b"".join([native.LIBRARY.read_bytes(), *map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))])
).digest()


class LoadedModule:
    """Kernels are translated, and variables allocated, when first asked for."""

    def __init__(self, image: bytes, device: int) -> None:
        if image.startswith((b"\x7fELF", b"\x50\xed\x55\xba")):
            raise PtxError("cupysim runs PTX, and this module is machine code (a cubin or a fatbin)")
        self._source, self._device = image.replace(b"\0", b" "), device
        self._kernels: dict[str, native.Kernel] = {}
        self._variables: dict[str, np.ndarray] = {}

    @functools.cached_property
    def _module(self) -> ptx.Module:
        return ptx.parse_module(self._source.decode(errors="replace"))

    def kernel(self, name: str) -> native.Kernel:
        if name not in self._kernels:
            kernel = self._link(name, self._translation(name))
            self._kernels.setdefault(name, kernel)  # another thread may already have handed one out
        return self._kernels[name]

    def address_of(self, name: str) -> int:
        if name not in self._variables:
            if not (variable := self._module.variables.get(name)):
                raise PtxError(f"the module has no variable named {name}")
            padded = np.zeros(variable.size + 2 * variable.alignment, np.uint8)
            storage = padded[-padded.ctypes.data % variable.alignment :][: variable.size]
            memory.adopt(storage, storage.ctypes.data, variable.size, self._device)
            self._variables.setdefault(name, storage)
            self._initialize(storage, variable)
        return int(self._variables[name].ctypes.data)

    def _translation(self, name: str) -> Translation:
        def translate(path: Path) -> None:
            path.write_bytes(zlib.compress(pickle.dumps(lower(self._module, name)), level=1))

        path = cached_file(b"\0".join([_VERSION, name.encode(), self._source]), ".kernel", translate)
        return pickle.loads(zlib.decompress(path.read_bytes()))

    def _link(self, name: str, translation: Translation) -> native.Kernel:
        """Fills in the addresses, which differ from process to process."""
        code = np.frombuffer(translation.code, np.int64).reshape(-1, native.INSTRUCTION.size // 8).copy()
        code[:, 0] += native.ORIGIN
        constants = [
            (self.address_of(value) if isinstance(value, str) else value, row)
            for row, value in translation.constants.items()
        ]
        return native.Kernel(
            name=name.encode(),
            name_index=tracing.name_index(name),
            source=self._source,
            device=self._device,
            code=code.tobytes(),
            constants=np.array(constants, np.uint64).tobytes(),
            constant_count=len(constants),
            **translation.fields,
        )

    def _initialize(self, storage: np.ndarray, variable: ptx.Variable) -> None:
        items = ptx.split_list(re.sub(r"generic\(|[{})]", "", variable.initializer or ""))
        elements = storage.view(f"u{ptx.TYPE_BITS[variable.type] // 8}")
        if len(items) > len(elements):
            raise PtxError(f"{variable.name} has too many initial values")
        values = [
            self.address_of(item) if item in self._module.variables else ptx.parse_number(item, variable.type)
            for item in items
        ]
        elements[: len(values)] = np.array(values, np.uint64)
