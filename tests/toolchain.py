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
    registers: int
    spilled_bytes: int
    instructions: list[str]  # SASS opcodes with their modifiers, such as LDG.E.128
    static_shared_bytes: int = 0
    text: str = ""  # the kernel, as nvdisasm prints it
    warnings: str = ""  # of ptxas, which only warns when it serialises wgmma or ignores setmaxnreg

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
    saved = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.listing.json"
    if not saved.exists():
        report = json.dumps(vars(_compile(kernel, options)))
        saved.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=saved.parent, delete=False) as partial:
            partial.write(report)
        Path(partial.name).replace(saved)
    return MachineCode(**json.loads(saved.read_text()))


def is_fused(kernel):
    return kernel.expression.startswith(("matmul<Resident", "matmul<KLoop"))


def sound_code(kernel, architecture):
    """Its machine code, which must not spill, and must use the tensor cores if it is fused."""
    code = machine_code(kernel, architecture)
    if architecture in SPILL_FREE:
        assert (code.spilled_bytes, code.count("LDL|STL")) == (0, 0), kernel.expression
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


def disassembled(kernel, options, *printing):
    """The compiler's log, the SASS as nvdisasm prints it with these flags, and the kernel's symbol."""
    (program,) = _checked(nvrtc.nvrtcCreateProgram(kernel.code.encode(), b"kernel.cu", 0, [], []))
    _checked(nvrtc.nvrtcAddNameExpression(program, kernel.expression.encode()))
    flags = [option.encode() for option in (*options, "--ptxas-options=-v")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
        cubin.flush()
        command = [find_nvidia_binary_utility("nvdisasm") or "nvdisasm", "--print-code", *printing]
        text = subprocess.run([*command, cubin.name], check=True, capture_output=True, text=True).stdout
    (name,) = _checked(nvrtc.nvrtcGetLoweredName(program, kernel.expression.encode()))
    name = name.decode()
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return log, text, name


def _compile(kernel, options):
    log, text, name = disassembled(kernel, options)
    # The module may hold other kernels too.
    usage = re.search(rf"entry function '{name}'.*?Used (\d+) registers([^\n]*)", log, re.DOTALL)
    own_text = text.partition(f"\n.text.{name}:")[2].partition("\n//-----")[0]
    return MachineCode(
        registers=int(usage[1]),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        instructions=re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(?!NOP)([A-Z][\w.]*)", text),
        static_shared_bytes=sum(map(int, re.findall(r"(\d+) bytes smem", usage[2]))),
        text=re.sub(r"[ \t]+", " ", own_text),
        warnings="\n".join(re.findall(r".*(?:\(C75\d\d\)|Potential Performance Loss).*", log)),
    )
