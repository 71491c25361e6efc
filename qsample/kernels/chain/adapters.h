/* LoRA adapters, of which each slot of a flat step may have one (see docs/reference/program.md).
 *
 * A row without an adapter is not touched, and one with an adapter depends on no other row. */
#pragma once

#include "../isa/isa.h"
#include "slabs.h"

enum { MAX_ADAPTERS = 256, MAX_LORA_RANK = 1 << 13 /* of all of a matrix's modules together */ };

/* Some of a step's rows that have one adapter. */
typedef struct {
    int32_t adapter, first, count; /* the last two are of `Assignment.order` */
} Piece;

/* Which adapter each of a step's tokens has, or each of its picks. */
typedef struct {
    int32_t *adapters; /* by row, or -1 */
    int32_t *order;    /* the rows that have one, by adapter */
    Piece *pieces;
    int64_t rows, piece_count;
} Assignment;

/* What the adapters do to one matrix. */
typedef struct {
    Lora *loras; /* by adapter. One that leaves the matrix alone has a rank of 0 */
    Slab *slab;
    int count;
} Updates;

/* `by_slot` is the input that has each slot's adapter, which must be below `count`. */
bool assign_adapters(Node *, int by_slot, int count, bool of_picks, Assignment *);
void free_assignment(Assignment *);

/* From the attributes `lora_a.N`, `lora_b.N`, `lora_scales.N` and `lora_bands.N` of each adapter N. They are copied,
 * so that a step reads them in order. */
bool read_updates(Node *, int count, int64_t columns, int64_t panels, Updates *);
void release_updates(Updates *);
/* The largest rank among the rows' adapters. */
int rank_in_use(const Updates *, const Assignment *);
