/* The manifest's checksums, in hexadecimal. Each function is false only if memory has run out. */
#pragma once

#include "base/files.h"
#include "base/json.h"

enum { CHECKSUM_BYTES = 33 };

/* XXH3-128. It leaves none of the file in this process's memory. */
bool file_checksum(const MappedFile *file, char checksum[CHECKSUM_BYTES]);
/* XXH3-64 of a value as Python's `json.dumps` writes it, with its keys sorted and every number as a float. */
bool key_checksum(const cJSON *value, char checksum[CHECKSUM_BYTES]);
