/* Products of bytes on x86 without VNNI. The including file gives `Integers`, VECTOR for its instructions' names, and
 * `with_signs`. plain.c says what each function does. */
#pragma once

enum { SMALL_SPAN = 32 }; /* eight pairs of products of 15 x 127 still fit in 16 bits */

/* Keeps the compiler from regrouping a chain of sums, for which it then has too few registers. */
INLINE Sums settled(Integers sums) {
    __asm__("" : "+v"(sums));
    return (Sums)sums;
}

INLINE Sums add_pairs(Sums sums, Integers pairs) {
    return sums + (Sums)VECTOR(madd_epi16)(pairs, VECTOR(set1_epi16)(1));
}

/* The products are summed in pairs in 16 bits, which two of 255 x 127 overflow. So the weights are stored signed, and
 * hand their signs to the activations. */
INLINE Sums dot(Sums sums, Words weights, const char *x) {
    Integers signed_x = with_signs(VECTOR(set1_epi32)(four_bytes(x)), (Integers)weights);
    return settled((Integers)add_pairs(sums, VECTOR(maddubs_epi16)(VECTOR(abs_epi8)((Integers)weights), signed_x)));
}

INLINE Sums begin_small(UNUSED Sums sums) { return sums_from(0); }

INLINE Sums dot_small(Sums small, Words first, Words second, const char *x) {
    Integers of_first = VECTOR(maddubs_epi16)((Integers)first, VECTOR(set1_epi32)(four_bytes(x)));
    Integers of_second = VECTOR(maddubs_epi16)((Integers)second, VECTOR(set1_epi32)(four_bytes(x + 4)));
    return settled(VECTOR(add_epi16)((Integers)small, VECTOR(add_epi16)(of_first, of_second)));
}

INLINE Sums end_small(Sums sums, Sums small) { return add_pairs(sums, (Integers)small); }
