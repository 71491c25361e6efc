/* use_each: for each line of the input, use the bundle in that folder, and print the code and any message. */
#include <stdio.h>
#include <string.h>

#include "use_bundle.h"

int main(void) {
    for (char folder[4096]; fgets(folder, sizeof folder, stdin); fflush(stdout)) {
        uint64_t hash;
        folder[strcspn(folder, "\n")] = 0;
        qsample_error error = use_bundle(folder, &hash);
        for (char *line_end; (line_end = strchr(error.message, '\n'));) *line_end = ' ';
        printf("%d %s\n", error.code, error.message);
    }
}
