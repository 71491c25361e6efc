/* What the host uploads for a step. backends/native_cuda/step.py writes it, and no kernel does. */
#pragma once

#include "basics.cuh"

constexpr int LATEST = -2; /* in place of an id: the token that the slot drew last */

struct Run { /* as in slots.h */
    int slot, start, count, drafts, picks, first_row, first_pick;
};

/* The runs follow it. Each `_at` is where a list begins, in words from here, or 0 if the step has none. */
struct Step {
    int runs, tokens, picks;
    int stops, biases; /* how long each slot's lists are */
    int ids_at, targets_at, mask_index_at, masks_at;

    DEVICE const int *words(int at) const { return &runs + at; }
    DEVICE Run run(int index) const { return ((const Run *)(this + 1))[index]; }

    DEVICE int id(int row, int slot, const int *latest) const {
        int given = words(ids_at)[row];
        return given == LATEST ? latest[slot] : given;
    }

    template <class Test>
    DEVICE Run last_run_that(Test begins_in_time) const {
        int low = 0, high = runs;
        while (high - low > 1) {
            int middle = (low + high) / 2;
            if (begins_in_time(run(middle))) low = middle;
            else high = middle;
        }
        return run(low);
    }

    DEVICE Run run_of_row(int row) const {
        return runs == tokens ? run(row) : last_run_that([=](Run each) { return each.first_row <= row; });
    }

    DEVICE Run run_of_pick(int pick) const {
        return last_run_that([=](Run each) { return each.first_pick <= pick; });
    }
};
