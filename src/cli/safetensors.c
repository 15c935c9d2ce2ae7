#include "cli/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef TW_HAVE_JANSSON
#include <jansson.h>

enum { PREFIX_BYTES = 8, LARGEST_HEADER = 100000000 }; /* as the format says */

static const char *const DTYPE_NAMES[] = {
    [TW_BOOL] = "BOOL", [TW_U8] = "U8",          [TW_I8] = "I8",          [TW_I16] = "I16",
    [TW_I32] = "I32",   [TW_I64] = "I64",        [TW_F16] = "F16",        [TW_BF16] = "BF16",
    [TW_F32] = "F32",   [TW_F8E4M3] = "F8_E4M3", [TW_F8E5M2] = "F8_E5M2", [TW_F64] = "F64",
    [TW_C64] = "C64",
};
enum { DTYPE_COUNT = sizeof DTYPE_NAMES / sizeof *DTYPE_NAMES };

/* Reading */

static bool read_count(const json_t *list, size_t index, int64_t *count) {
    *count = json_integer_value(json_array_get(list, index));
    return json_is_integer(json_array_get(list, index)) && *count >= 0;
}

static bool read_tensor(const char *name, const json_t *entry, const char *data, size_t bytes,
                        tw_tensor *tensor, tw_error *error) {
    const char *spelling = json_string_value(json_object_get(entry, "dtype"));
    const json_t *sizes = json_object_get(entry, "shape");
    const json_t *offsets = json_object_get(entry, "data_offsets");
    int64_t shape[TW_MAX_RANK], start, end;
    if (!spelling || !json_is_array(sizes) || json_array_size(offsets) != 2 ||
        !read_count(offsets, 0, &start) || !read_count(offsets, 1, &end) || end < start)
        return fail(error, TW_ERROR_INPUT, "the header's entry for '%s' is malformed", name);
    int dtype = 0, rank = (int)json_array_size(sizes);
    while (dtype < DTYPE_COUNT && strcmp(DTYPE_NAMES[dtype], spelling) != 0)
        dtype++;
    if (dtype == DTYPE_COUNT)
        return fail(error, TW_ERROR_INPUT, "'%s' has the dtype %s, which tensorweld lacks", name,
                    spelling);
    if (rank > TW_MAX_RANK)
        return fail(error, TW_ERROR_INPUT, "'%s' has more than %d axes", name, TW_MAX_RANK);
    int64_t needed = (int64_t)tw_dtype_size((tw_dtype)dtype);
    for (int axis = 0; axis < rank; axis++)
        if (!read_count(sizes, (size_t)axis, &shape[axis]) ||
            __builtin_mul_overflow(needed, shape[axis], &needed))
            return fail(error, TW_ERROR_INPUT, "'%s' has an impossible shape", name);
    if (needed != end - start)
        return fail(error, TW_ERROR_INPUT, "'%s' does not have the bytes that its shape needs",
                    name);
    if ((uint64_t)end > bytes)
        return fail(error, TW_ERROR_INPUT, "the file is cut short: it ends before '%s' does", name);
    *tensor = tw_tensor_dense((char *)data + start, (tw_dtype)dtype, rank, shape);
    return true;
}

static bool read_tensors(json_t *header, const char *data, size_t bytes, tensor_file *file,
                         tw_error *error) {
    const char *name;
    json_t *entry;
    file->tensors = calloc(json_object_size(header) + 1, sizeof *file->tensors);
    if (!file->tensors) return fail(error, TW_ERROR_MEMORY, "out of memory");
    json_object_foreach(header, name, entry) {
        if (!strcmp(name, "__metadata__")) continue;
        named_tensor *next = &file->tensors[file->count++];
        next->name = strdup(name);
        if (!next->name) return fail(error, TW_ERROR_MEMORY, "out of memory");
        if (!read_tensor(name, entry, data, bytes, &next->tensor, error)) return false;
    }
    return true;
}

bool safetensors_parse(const char *data, size_t bytes, tensor_file *file, tw_error *error) {
    uint64_t length = 0;
    if (bytes <= PREFIX_BYTES || data[PREFIX_BYTES] != '{')
        return fail(error, TW_ERROR_INPUT, "this is not a safetensors file");
    for (int i = 0; i < PREFIX_BYTES; i++)
        length |= (uint64_t)(unsigned char)data[i] << 8 * i;
    if (length > LARGEST_HEADER)
        return fail(error, TW_ERROR_INPUT, "the header is longer than the limit of %d bytes",
                    LARGEST_HEADER);
    if (length > bytes - PREFIX_BYTES)
        return fail(error, TW_ERROR_INPUT, "the file is cut short: it ends within its header");
    json_error_t cause;
    json_t *header = json_loadb(data + PREFIX_BYTES, length, JSON_REJECT_DUPLICATES, &cause);
    bool read = header ? read_tensors(header, data + PREFIX_BYTES + length,
                                      bytes - PREFIX_BYTES - length, file, error)
                       : fail(error, TW_ERROR_INPUT, "the header is not JSON: %s", cause.text);
    json_decref(header);
    return read;
}

/* Writing. Wider dtypes come first, so that every tensor is aligned. */

enum { WIDEST_DTYPE = 8 };

static json_t *list_of(const int64_t *integers, int count) {
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        if (json_array_append_new(list, json_integer(integers[i])) != 0)
            return json_decref(list), NULL;
    return list;
}

static bool describe(json_t *header, const named_tensor *named, size_t *offset) {
    const tw_tensor *tensor = &named->tensor;
    const int64_t ends[] = {(int64_t)*offset, (int64_t)(*offset + bytes_of(tensor))};
    *offset = (size_t)ends[1];
    json_t *entry = json_object();
    return json_object_set_new(header, named->name, entry) == 0 &&
           json_object_set_new(entry, "dtype", json_string(DTYPE_NAMES[tensor->dtype])) == 0 &&
           json_object_set_new(entry, "shape", list_of(tensor->shape, tensor->rank)) == 0 &&
           json_object_set_new(entry, "data_offsets", list_of(ends, 2)) == 0;
}

static char *header_text(const named_tensor *tensors, int count) {
    json_t *header = json_object();
    size_t offset = 0;
    bool made = header != NULL;
    for (size_t width = WIDEST_DTYPE; width > 0; width /= 2)
        for (int i = 0; made && i < count; i++)
            if (tw_dtype_size(tensors[i].tensor.dtype) == width)
                made = describe(header, &tensors[i], &offset);
    char *text = made ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    return text;
}

bool safetensors_write(const char *path, const named_tensor *tensors, int count, tw_error *error) {
    for (int i = 0; i < count; i++)
        if ((int)tensors[i].tensor.dtype >= DTYPE_COUNT)
            return fail(error, TW_ERROR_INPUT, "'%s' is %s, which safetensors cannot hold",
                        tensors[i].name, tw_dtype_name(tensors[i].tensor.dtype));
    char *header = header_text(tensors, count);
    if (!header) return fail(error, TW_ERROR_MEMORY, "out of memory");
    output_file out;
    bool opened = output_open(&out, path, error);
    if (opened) {
        uint64_t length = (strlen(header) + WIDEST_DTYPE - 1) / WIDEST_DTYPE * WIDEST_DTYPE;
        for (int i = 0; i < PREFIX_BYTES; i++)
            fputc((int)(length >> 8 * i & 0xff), out.stream);
        fprintf(out.stream, "%-*s", (int)length, header);
        for (size_t width = WIDEST_DTYPE; width > 0; width /= 2)
            for (int i = 0; i < count; i++)
                if (tw_dtype_size(tensors[i].tensor.dtype) == width)
                    fwrite(tensors[i].tensor.data, 1, bytes_of(&tensors[i].tensor), out.stream);
    }
    free(header);
    return opened && output_commit(&out, error);
}

#else

static bool lacks_jansson(tw_error *error) {
    return fail(error, TW_ERROR_UNSUPPORTED,
                "this tensorweld was built without Jansson, which safetensors files need: install "
                "libjansson-dev (or jansson-devel), and build it again");
}

bool safetensors_parse(const char *data, size_t bytes, tensor_file *file, tw_error *error) {
    (void)data, (void)bytes, (void)file;
    return lacks_jansson(error);
}

bool safetensors_write(const char *path, const named_tensor *tensors, int count, tw_error *error) {
    (void)path, (void)tensors, (void)count;
    return lacks_jansson(error);
}

#endif

static bool map_file(int descriptor, tensor_file *file, tw_error *error) {
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        return fail(error, TW_ERROR_INPUT, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode))
        return fail(error, TW_ERROR_INPUT, "tensors are mapped, so this must be a plain file");
    if (status.st_size == 0) return fail(error, TW_ERROR_INPUT, "the file is empty");
    void *map = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (map == MAP_FAILED) return fail(error, TW_ERROR_INPUT, "%s", strerror(errno));
    *file = (tensor_file){.map = map, .bytes = (size_t)status.st_size};
    return true;
}

bool safetensors_open(const char *path, tensor_file *file, tw_error *error) {
    tw_error cause;
    *file = (tensor_file){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    bool read = map_file(descriptor, file, &cause) &&
                safetensors_parse(file->map, file->bytes, file, &cause);
    if (descriptor >= 0) close(descriptor);
    return read || fail(error, cause.status, "%s: %s", path, cause.message);
}

void safetensors_close(tensor_file *file) {
    for (int i = 0; i < file->count; i++)
        free(file->tensors[i].name);
    free(file->tensors);
    if (file->map) munmap(file->map, file->bytes);
    *file = (tensor_file){0};
}
