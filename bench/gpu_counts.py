"""What a program compiled for an H100 would move and launch, counted without a card."""

import math
import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$")


@cache
def h100():
    """A device to compile for. It needs JAX's CUDA plugin, but no card or driver."""
    from jax.experimental import topologies

    found = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    return found.devices[0]


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def arrays(self):
        """The bits of an element, and the number of elements, of each array in the result."""
        for bits, sizes in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", self.shape):
            yield int(bits or 8), math.prod(int(size) for size in sizes.split(",") if size)

    @property
    def cells(self):
        return sum(cells for _, cells in self.arrays)

    @property
    def bytes(self):
        return sum(bits * cells for bits, cells in self.arrays) // 8

    def called(self, key):
        """The names of the computations under a key, such as "body"."""
        found = re.search(rf"\b{key}=(\{{.*?\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


class Kernel(NamedTuple):
    instruction: Instruction
    bytes: int  # read and written in one launch
    launches: int


class Program:
    """The optimised HLO of a compiled program."""

    def __init__(self, text):
        self.computations = defaultdict(dict)
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self.computations["ENTRY" if header[1] else header[2]]
            elif found := INSTRUCTION.match(line):
                name, shape, opcode, operands, attributes = found.groups("")
                operands = (
                    [operands] if opcode == "parameter" else re.findall(r"%([\w.-]+)", operands)
                )
                current[name] = Instruction(name, shape, opcode, operands, attributes)

    def kernels(self, computation="ENTRY", times=1, skipped=()):
        """A loop of unknown length counts once, and a conditional as its dearest branch.

        Whatever lies within a `jax.named_scope` in `skipped` is left out.
        """
        instructions = self.computations[computation]
        for each in instructions.values():
            if any(f"/{scope}/" in each.attributes for scope in skipped):
                continue
            if each.opcode in ("while", "conditional", "call"):
                yield from self._within(each, times, skipped)
            elif each.opcode not in NO_KERNEL and not each.opcode.endswith("-done"):
                yield Kernel(each, self._moved(each, instructions), times)

    def _within(self, control, times, skipped):
        if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', control.attributes):
            times *= int(trips[1])
        keys = ("body", "to_apply", "branch_computations", "true_computation", "false_computation")
        ways = [list(self.kernels(c, times, skipped)) for key in keys for c in control.called(key)]
        return max(ways, key=traffic)

    def _moved(self, kernel, instructions):
        """Each distinct operand once, or only its slices, and the result."""
        if kernel.opcode in ("slice", "dynamic-slice"):
            return 2 * kernel.bytes
        if kernel.opcode != "fusion":
            workspace = re.sub(r"s8\[\d+\]\{0\}\)$", "", kernel.shape)  # of cuBLAS
            operands = sum(instructions[name].bytes for name in set(kernel.operands))
            return operands + kernel._replace(shape=workspace).bytes
        fused = self.computations[kernel.called("calls")[0]]
        reads = defaultdict(int)
        for each in fused.values():
            if each.opcode == "parameter":
                operand = kernel.operands[int(each.operands[0])]
                reads[operand] = max(reads[operand], _share_read(each, fused) * each.bytes)
        updates = [each for each in fused.values() if each.opcode == "dynamic-update-slice"]
        untouched = sum(each.bytes - fused[each.operands[1]].bytes for each in updates)
        return round(sum(reads.values())) + max(kernel.bytes - untouched, 0)


def _share_read(value, fused):
    """How much of a value the rest of its fusion reads: all, unless it ends only in slices."""
    shares, waiting, seen = {}, [value], set()
    while waiting:
        source = waiting.pop()
        users = [each for each in fused.values() if source.name in each.operands]
        if not users:
            return 1
        for user in users:
            first = user.operands[0] == source.name
            if first and user.opcode in ("slice", "dynamic-slice", "gather"):
                # XLA repeats one slice for each of its uses.
                shares[user.cells, user.attributes.split(", metadata")[0]] = (
                    user.cells / value.cells
                )
            elif user.name in seen or (first and user.opcode == "dynamic-update-slice"):
                continue
            elif user.cells == value.cells and user.opcode != "dot":
                waiting.append(user)
                seen.add(user.name)
            else:
                return 1
    return min(1, sum(shares.values()))


def traffic(kernels):
    return sum(kernel.bytes * kernel.launches for kernel in kernels)


class Counts(NamedTuple):
    traffic: float  # bytes through memory, ignoring caches
    launches: int
    temporaries: int  # bytes

    @staticmethod
    def of(compiled, skipped=()):
        kernels = list(Program(compiled.as_text()).kernels(skipped=skipped))
        launches = sum(kernel.launches for kernel in kernels)
        return Counts(traffic(kernels), launches, compiled.memory_analysis().temp_size_in_bytes)
