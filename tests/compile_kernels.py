"""Compiles the Triton kernels for an A10, which needs no GPU, and prints the shared memory of each in bytes."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dpbench import fused
from dpbench.noise import chacha


def print_shared_bytes(kernel, types, constants, **options):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(types) if name != "fp32"}
    source = ASTSource(kernel, signature, constants, aligned)
    print(triton.compile(source, GPUTarget("cuda", 86, 32), options).metadata.shared)


stage_count = fused.count_gain_stages(8 * fused.MOST_FEATURES)
gain_constants = {"CENTRED": True, "ROWS": fused.ROWS_AT_ONCE, "BLOCK": fused.MOST_FEATURES, "STAGES": stage_count}
print_shared_bytes(fused._gains, ["*fp32"] * 3 + ["i32", "i32", "fp32"], gain_constants)
ghost_constants = {"TILE": 64, "DEPTH": fused.GRAM_BLOCK_BYTES // 4}
ghost_types = ["*fp32"] * 3 + ["i32"] * 7
print_shared_bytes(fused._ghost_moments_kernel, ghost_types, ghost_constants, num_stages=fused.GRAM_STAGES)
noise_constants = {"DISTRIBUTION": "normal", "TAIL_BITS": 16, "BLOCKS": chacha.BLOCKS_PER_PROGRAM}
print_shared_bytes(chacha._variates_kernel, ["*fp32", "*i32", "*fp32", "i32", "i32"], noise_constants)
