"""From a lowered graph to a program: one list of native operations, with no stock node between them."""
