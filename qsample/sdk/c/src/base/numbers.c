#include "numbers.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lists.h"

static bool is_blank(const char *text) { return !text[strspn(text, " \t\r\n")]; }

bool read_number(const char *text, double *number) {
    Bytes local = {0}; /* with the point that `strtod` expects */
    for (const char *at = text; *at; at++) {
        if (*at == '.') add_string(&local, localeconv()->decimal_point);
        else add_bytes(&local, at, 1);
    }
    char *end;
    *number = strtod(string_of(&local), &end);
    bool is_number = end != string_of(&local) && is_blank(end) && !local.has_failed;
    free_bytes(&local);
    return is_number && !text[strspn(text, "0123456789+-.eE \t\r\n")] && isfinite(*number);
}

bool read_integer(const char *text, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strchr(text, '-') ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, 10);
    return !errno && end != text && is_blank(end);
}
