/* qsample.Scorer: the log-probability of a given token at each position, and the likeliest tokens in its place.
 * `qsample.nn.scorer.Scorer` is the definition. */
#pragma once

#include "../node.h"

extern const Operator SCORER;
