#include "tensors.h"

#include <stdlib.h>

#include "kernels/system/system.h"

enum { ALIGNMENT = 16 /* of a constant in its file */ };
#define LARGEST_TENSOR ((int64_t)1 << 40)

static const struct {
    const char *name;
    int type, bytes;
} TYPES[] = {{"float32", FLOAT32, 4}, {"float16", FLOAT16, 2}, {"bfloat16", BFLOAT16, 2}, {"uint8", UINT8, 1},
             {"uint16", UINT16, 2},   {"int32", INT32, 4},     {"bool", BOOL, 1}};

/* 0 if the type is unknown, or the tensor is empty or huge. */
static int64_t bytes_for(const Array *form) {
    int64_t bytes = 0;
    for (int at = 0; at < LENGTH(TYPES); at++) bytes = TYPES[at].type == form->type ? TYPES[at].bytes : bytes;
    for (int axis = 0; axis < form->rank; axis++) {
        if (form->shape[axis] < 1 || bytes > LARGEST_TENSOR / form->shape[axis]) return 0;
        bytes *= form->shape[axis];
    }
    return form->rank && bytes <= PTRDIFF_MAX / 2 ? bytes : 0;
}

bool read_form(const cJSON *dtype, const cJSON *shape, int64_t dynamic, Array *form) {
    for (int at = 0; at < LENGTH(TYPES); at++) {
        form->type = is_string(dtype, TYPES[at].name) ? TYPES[at].type : form->type;
    }
    FOR_EACH(size, shape) {
        if (form->rank == MAX_RANK) return false;
        form->shape[form->rank++] = cJSON_IsString(size) ? dynamic : as_integer(size, 1, MAX_SIZE, 0);
    }
    return (form->bytes = bytes_for(form));
}

Array *add_tensor(Named **tensors, const char *name, Array array, qsample_error *error) {
    Named *named = new_zeros(1, sizeof *named, error);
    if (!named) return NULL;
    *named = (Named){.next = *tensors, .name = name, .array = array};
    return &(*tensors = named)->array;
}

Array *add_zeros(Named **tensors, const char *name, Array form, qsample_error *error) {
    Array *array = add_tensor(tensors, name, form, error);
    if (!array) return NULL;
    array->bytes = bytes_for(array);
    array->data = array->bytes ? reserve_addresses((size_t)array->bytes) : NULL;
    (*tensors)->owns_memory = array->data;
    if (array->data && commit_memory(array->data, (size_t)array->bytes, false)) return array;
    refuse(error, QSAMPLE_OUT_OF_MEMORY, "there is no room for %.60s. Use fewer slots, or a smaller max_context.",
           name);
    return NULL;
}

Named *tensor_named(Named *tensors, const char *name) {
    while (tensors && !(tensors->name && !strcmp(tensors->name, name))) tensors = tensors->next;
    return tensors;
}

static Array *add_constant(Named **tensors, Bundle *bundle, const cJSON *stored, qsample_error *error) {
    const char *name = as_string(member(stored, "file"), "");
    const MappedFile *file = file_bytes(bundle, name, error);
    if (!file) return NULL;
    Array array = {.use = CONSTANT};
    int64_t offset = as_integer(member(stored, "offset"), 0, LARGEST_TENSOR, -1);
    if (!read_form(member(stored, "dtype"), member(stored, "shape"), 0, &array) || offset < 0 || offset % ALIGNMENT ||
        (uint64_t)(offset + array.bytes) > file->size) {
        damaged(bundle, error, "program.json: a tensor in %.80s has a type, place or shape that cannot be", name);
        return NULL;
    }
    array.data = (void *)(file->data + offset);
    return add_tensor(tensors, NULL, array, error);
}

Array *tensor_for(Named **tensors, Bundle *bundle, const cJSON *input, qsample_error *error) {
    if (member(input, "stored")) return add_constant(tensors, bundle, member(input, "stored"), error);
    Named *named = tensor_named(*tensors, as_string(member(input, "name"), ""));
    return named ? &named->array : add_tensor(tensors, NULL, (Array){.use = INPUT}, error);
}

bool add_columns(Named **tensors, const Rows *rows, qsample_error *error) {
    for (const Column *column = rows->columns; column < rows->columns + rows->count; column++) {
        int type = column->type == FLOAT_ROWS ? FLOAT32 : column->type == INT_ROWS ? INT32 : BOOL;
        Array array = {column->data, 0, {rows->slots, column->width}, type, 2, INPUT};
        if (!add_tensor(tensors, column->name, array, error)) return false;
        (*tensors)->column = column;
    }
    return true;
}

void follow_columns(Named *tensors) {
    for (; tensors; tensors = tensors->next) {
        if (!tensors->column) continue;
        tensors->array.data = tensors->column->data;
        tensors->array.shape[1] = tensors->column->width;
    }
}

void close_tensors(Named **tensors) {
    for (Named *named; (named = *tensors); free(named)) {
        *tensors = named->next;
        if (named->owns_memory) release_addresses(named->array.data, (size_t)named->array.bytes);
    }
}
