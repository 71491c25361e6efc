/* Verify a graph's file, and every file that it would make ONNX Runtime read. */
#pragma once

#include "bundle/bundle.h"

/* `name` is a key of the manifest's `graphs`. Returns the name of the graph's own file, or NULL. */
const char *verify_graph(Bundle *bundle, const char *name, qsample_error *error);
