/* A program's operations and the sampler, for NVIDIA GPUs (see docs/internals/cuda-kernels.md).
 *
 * Each function repeats the arithmetic of the CPU's file that it names, in the same order. The compiler may not fuse or
 * reorder. `Op` is a type whose members are one operation's sizes and settings. */
#pragma once

#include "attention.cuh"
#include "choices.cuh"
#include "draw.cuh"
#include "float_matrices.cuh"
#include "integer_matrices.cuh"
#include "recurrence.cuh"
#include "rows.cuh"
