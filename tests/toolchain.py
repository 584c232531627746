"""The real compiler without a card: a Kernel as machine code for any architecture."""

import hashlib
import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_binary_utility

from cupyops._runtime import launch, tuning
from cupyops._runtime.diagnosis import cache_folder
from tests import sass

ARCHITECTURES = (75, 80, 86, 90, 100, 120)
SPILL_FREE = (80, 90)


@dataclass
class MachineCode:
    """It is disassembled only on demand, which takes as long as compiling it did."""

    cubin: Path
    symbol: str
    registers: int
    spilled_bytes: int
    stack_bytes: int
    static_shared_bytes: int
    warnings: str  # of ptxas, which only warns when it serialises wgmma or ignores setmaxnreg

    @cached_property
    def text(self) -> str:
        """The kernel as nvdisasm prints it. The module may hold other kernels too."""
        saved = self.cubin.with_suffix(".sass")
        if not saved.exists():
            own = _nvdisasm(self.cubin).partition(f"\n.text.{self.symbol}:")[2].partition("\n//-----")[0]
            _save(saved, re.sub(r"[ \t]+", " ", own).encode())
        return saved.read_text()

    @cached_property
    def instructions(self) -> list[str]:
        """SASS opcodes with their modifiers, such as LDG.E.128."""
        return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(?!NOP)([A-Z][\w.]*)", self.text)

    @property
    def spills(self) -> bool:
        """An array that the code indexes is in local memory too, though ptxas reports no spill."""
        return bool(self.spilled_bytes or (self.stack_bytes and self.count("LDL|STL")))

    @cached_property
    def flow(self) -> sass.Flow:
        return sass.Flow(sass.parse(self.text))

    def count(self, pattern):
        return sum(bool(re.match(pattern, opcode)) for opcode in self.instructions)


@contextmanager
def launched_kernels():
    """Collects the RawModule kernels that the block launches, each once."""
    kernels, compiled = [], launch._compiled

    def record(kernel, device):
        if kernel not in kernels:
            kernels.append(kernel)
        return compiled(kernel, device)

    # An override drops the plans, whose launches keep their compiled kernels.
    with tuning.override(), mock.patch.object(launch, "_compiled", record):
        yield kernels


def options_for(kernel, architecture):
    """Those with which CuPy compiles on such a card."""
    return [*kernel.options, "-ftz=true", "--device-as-default-execution-space", f"-arch=sm_{architecture}"]


def machine_code(kernel, architecture):
    """Compiled as CuPy compiles it on such a card. Results are kept beside CuPy's own cache."""
    options = options_for(kernel, architecture)
    key = repr((kernel.code, kernel.expression, options, _checked(nvrtc.nvrtcVersion())))
    saved = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    cubin = saved.with_suffix(".elf")
    if not saved.exists():
        log, binary, symbol = _compiled(kernel, options)
        _save(cubin, binary)
        _save(saved, json.dumps(_resources(log, symbol)).encode())
    return MachineCode(cubin, **json.loads(saved.read_text()))


def _save(path, data):
    """Other workers see the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(data)
    Path(partial.name).replace(path)


def is_fused(kernel):
    return kernel.expression.startswith(("matmul<Resident", "matmul<KLoop"))


def sound_code(kernel, architecture):
    """Its machine code, which must not spill, and must use the tensor cores if it is fused."""
    code = machine_code(kernel, architecture)
    if architecture in SPILL_FREE:
        assert not code.spills, kernel.expression
    if kernel.target:
        assert code.count("HGMMA") and not code.count("HMMA") and not code.warnings, (
            kernel.expression,
            code.warnings,
        )
    elif is_fused(kernel):
        assert all(map(code.count, ("HMMA.16816.F32", "LDSM", r"LDGSTS.*\.128"))), kernel.expression
    return code


def _checked(result):
    status, *values = result
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    return values


def _fetch(program, size_of, contents_of):
    buffer = bytes(*_checked(size_of(program)))
    _checked(contents_of(program, buffer))
    return buffer


def _compiled(kernel, options):
    """The compiler's log, the cubin, and the kernel's symbol."""
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel.code.encode(), b"kernel.cu", 0, [], []))
    _checked(nvrtc.nvrtcAddNameExpression(program, kernel.expression.encode()))
    flags = [option.encode() for option in (*options, "--ptxas-options=-v")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    (symbol,) = _checked(nvrtc.nvrtcGetLoweredName(program, kernel.expression.encode()))
    symbol = symbol.decode()
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return log, cubin, symbol


def _nvdisasm(file, *printing):
    command = [find_nvidia_binary_utility("nvdisasm") or "nvdisasm", "--print-code", *printing, file]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def disassembled(kernel, options, *printing):
    """The module's SASS, as nvdisasm prints it with these flags."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(_compiled(kernel, options)[1])
        file.flush()
        return _nvdisasm(file.name, *printing)


def _resources(log, symbol):
    def total(what, text=log):
        return sum(map(int, re.findall(rf"(\d+) bytes {what}", text)))

    usage = re.search(rf"entry function '{symbol}'.*?Used (\d+) registers([^\n]*)", log, re.DOTALL)
    return {
        "symbol": symbol,
        "registers": int(usage[1]),
        "spilled_bytes": total("spill stores"),
        "stack_bytes": total("stack frame"),
        "static_shared_bytes": total("smem", usage[2]),
        "warnings": "\n".join(re.findall(r".*(?:\(C75\d\d\)|Potential Performance Loss).*", log)),
    }
