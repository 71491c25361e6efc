#include "numbers.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define BLANKS " \t\r\n"
enum { MOST_DIGITS = 400 /* on each side of the point */ };

static bool is_blank(const char *text) { return !text[strspn(text, BLANKS)]; }

/* `strtod` takes the locale's point, so it gets the number with none: 0.75 as 075e-2. */
bool read_number(const char *text, double *number) {
    text += strspn(text, BLANKS);
    size_t sign = *text == '-' || *text == '+', whole = sign + strspn(text + sign, DIGITS);
    const char *fraction = text + whole + (text[whole] == '.');
    size_t places = strspn(fraction, DIGITS);
    char *end = (char *)fraction + places, pointless[2 * MOST_DIGITS + 32];
    long power = *end == 'e' || *end == 'E' ? strtol(end + 1, &end, 10) : 0;
    if (whole + places == sign || whole > MOST_DIGITS || places > MOST_DIGITS || !strchr(DIGITS ".", end[-1])) {
        return false;
    }
    if (power < -10000 || power > 10000 || !is_blank(end)) return false;
    snprintf(pointless, sizeof pointless, "%.*s%.*se%d", (int)whole, text, (int)places, fraction,
             (int)power - (int)places);
    return isfinite(*number = strtod(pointless, NULL));
}

bool read_integer(const char *text, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strchr(text, '-') ? (uint64_t)strtoll(text, &end, 10) : strtoull(text, &end, 10);
    return !errno && end != text && is_blank(end);
}
