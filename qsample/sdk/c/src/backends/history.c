#include "backend.h"

void write_history(const char *name, History history, void *row, int64_t width) {
    if (!strcmp(name, "token_state")) {
        for (int32_t at = 0; at < history.count; at++) ((int32_t *)row)[at % width] = history.ids[at];
        return;
    }
    memset(row, 0, (size_t)width * (strcmp(name, "frequency_state") ? sizeof(uint8_t) : sizeof(int32_t)));
    if (strcmp(name, "repetition_state")) return;
    for (int32_t at = 0; at < history.count; at++) {
        if (history.ids[at] < width) ((uint8_t *)row)[history.ids[at]] = true;
    }
}
