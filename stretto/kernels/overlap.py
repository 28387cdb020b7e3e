"""Programmatic dependent launch: a kernel starts, and loads its weights, while the kernels before it still run.

Many kernels are then in flight at once, so each keeps three rules:

1. Before `wait_for_inputs` it writes nothing.
2. Before it, it reads only what was final at the last launch without overlap: weights, the step's positions and
   page lists, and cache rows of earlier steps.
3. At least one of its programs waits, whatever the data. A kernel is complete only when all its programs are, and
   that is what tells its successor that every earlier kernel is complete too.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def start_next_kernel(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
