"""The simulated card's description: an H100, with the shared memory of whichever capability is asked for."""

from dataclasses import dataclass

MEMORY_BYTES = 80 << 30
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)

# By capability: KiB of shared memory that a block can opt in to, and threads per multiprocessor.
_LIMITS = {
    (7, 5): (64, 1024),
    (8, 0): (163, 2048),
    (8, 6): (99, 1536),
    (8, 9): (99, 1536),
    (9, 0): (227, 2048),
    (10, 0): (227, 2048),
    (12, 0): (99, 1536),
}


@dataclass(frozen=True)
class Card:
    devices: int
    capability: tuple[int, int]

    def __post_init__(self) -> None:
        if self.devices < 1:
            raise ValueError(f"devices must be at least 1, not {self.devices}")
        if self.capability not in _LIMITS:
            raise ValueError(f"capability must be one of {list(_LIMITS)}, not {self.capability}")

    @property
    def shared_bytes_opt_in(self) -> int:
        return _LIMITS[self.capability][0] << 10

    def _figures(self) -> list[tuple[str, str, int]]:
        """Each figure's name as a device attribute and as a device property, and its value."""
        reserved = 1024 if self.capability >= (8, 0) else 0
        return [
            ("ComputeCapabilityMajor", "major", self.capability[0]),
            ("ComputeCapabilityMinor", "minor", self.capability[1]),
            ("MultiProcessorCount", "multiProcessorCount", 132),
            ("WarpSize", "warpSize", 32),
            ("MaxThreadsPerBlock", "maxThreadsPerBlock", 1024),
            ("MaxThreadsPerMultiProcessor", "maxThreadsPerMultiProcessor", _LIMITS[self.capability][1]),
            ("MaxRegistersPerBlock", "regsPerBlock", 65536),
            ("MaxRegistersPerMultiprocessor", "regsPerMultiprocessor", 65536),
            ("MaxSharedMemoryPerBlock", "sharedMemPerBlock", 48 << 10),
            ("MaxSharedMemoryPerBlockOptin", "sharedMemPerBlockOptin", self.shared_bytes_opt_in),
            (
                "MaxSharedMemoryPerMultiprocessor",
                "sharedMemPerMultiprocessor",
                self.shared_bytes_opt_in + reserved,
            ),
            ("ReservedSharedMemoryPerBlock", "reservedSharedMemPerBlock", reserved),
            ("TotalConstantMemory", "totalConstMem", 64 << 10),
            ("L2CacheSize", "l2CacheSize", 50 << 20),
            ("UnifiedAddressing", "unifiedAddressing", 1),
            ("Integrated", "integrated", 0),
            ("PageableMemoryAccess", "pageableMemoryAccess", 0),
            ("MemoryPoolsSupported", "memoryPoolsSupported", 0),
        ]

    def attributes(self) -> dict[str, int]:
        figures = {attribute: value for attribute, _, value in self._figures()}
        for axis, block, grid in zip("XYZ", _MAX_BLOCK, _MAX_GRID, strict=True):
            figures |= {f"MaxBlockDim{axis}": block, f"MaxGridDim{axis}": grid}
        return figures

    def properties(self) -> dict[str, object]:
        return {
            "name": b"cupysim (simulated on the CPU)",
            "totalGlobalMem": MEMORY_BYTES,
            "maxThreadsDim": _MAX_BLOCK,
            "maxGridSize": _MAX_GRID,
            **{name: value for _, name, value in self._figures()},
        }
