/* The tensors that an archive holds: where they lie, and whether they fit their members. */

#include "base/clock.h"
#include "import/pt2/reader.h"

static bool read_integers(json_t *list, int count, int64_t *integers) {
    for (int i = 0; i < count; i++) {
        json_t *integer = json_object_get(json_array_get(list, (size_t)i), "as_int");
        integers[i] = json_is_integer(integer) ? json_integer_value(integer) : -1;
        if (integers[i] < 0) return false;
    }
    return json_array_size(list) == (size_t)count;
}

static bool read_layout(json_t *description, tw_payload *payload) {
    tw_tensor *tensor = &payload->tensor;
    json_t *sizes = json_object_get(description, "sizes");
    json_t *offset = json_object_get(json_object_get(description, "storage_offset"), "as_int");
    if (json_array_size(sizes) > TW_MAX_RANK) return false;
    tensor->rank = (int)json_array_size(sizes);
    payload->offset = json_integer_value(offset);
    return payload->offset >= 0 && read_integers(sizes, tensor->rank, tensor->shape) &&
           read_integers(json_object_get(description, "strides"), tensor->rank, tensor->strides) &&
           tw_read_dtype(json_object_get(description, "dtype"), &tensor->dtype);
}

/* Tied weights share a member. */
static tw_member *member_named(tw_reader *r, tw_table *members, const char *folder,
                               const char *file) {
    size_t capacity = strlen(folder) + strlen(file) + 1;
    char *name = TW_NEW(&r->scratch, char, capacity);
    tw_text_printf((tw_text[]){tw_text_over(name, capacity)}, "%s%s", folder, file);
    tw_member **slot = (tw_member **)tw_table_named(&r->scratch, members, name, strlen(name));
    if (!*slot) {
        *slot = TW_NEW(&r->scratch, tw_member, 1);
        (*slot)->name = name;
        TW_PUSH(&r->scratch, r->members, *slot);
    }
    return *slot;
}

static bool read_config(tw_reader *r, tw_document *document, const char *folder) {
    tw_table members = {0};
    const char *name;
    json_t *entry;
    if (!tw_document_parse(document, &r->scratch, r->error)) return false;
    json_object_foreach(json_object_get(document->root, "config"), name, entry) {
        if (json_is_true(json_object_get(entry, "use_pickle")))
            return tw_unsupported(
                r,
                "'%s' is pickled, as a tensor subclass or a custom object is, and "
                "tensorweld never reads a pickle",
                name);
        tw_payload *payload = TW_NEW(&r->scratch, tw_payload, 1);
        json_t *place = json_object_get(entry, "tensor_meta");
        if (!read_layout(tw_document_part(document, &r->scratch, place)->json, payload))
            return tw_malformed(r, "the weight '%s' has no dtype and layout that tensorweld knows",
                                name);
        payload->member = member_named(r, &members, folder, tw_json_text(entry, "path_name"));
        *tw_table_named(&r->scratch, &r->payloads, name, strlen(name)) = payload;
    }
    return true;
}

bool tw_read_payloads(tw_reader *r) {
    return read_config(r, &r->documents[TW_PT2_WEIGHTS], "data/weights/") &&
           read_config(r, &r->documents[TW_PT2_CONSTANTS], "data/constants/");
}

/* How many elements lie from a tensor's first to its last. -1 if they are beyond count. */
static int64_t span_of(const tw_tensor *tensor) {
    int64_t span = 1, reach;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0) return 0;
    for (int axis = 0; axis < tensor->rank; axis++)
        if (__builtin_mul_overflow(tensor->shape[axis] - 1, tensor->strides[axis], &reach) ||
            __builtin_add_overflow(span, reach, &span))
            return -1;
    return span;
}

/* Each input gets memory of its own if it is written, so no other could see the writes. */
static bool check_unshared(tw_reader *r, int written) {
    const tw_member *member = r->entrances.items[written].payload->member;
    for (int i = 0; i < r->entrances.count; i++) {
        const tw_payload *other = r->entrances.items[i].payload;
        if (i != written && other && other->member == member && member->bytes > 0 &&
            r->model->graph->inputs.items[i]->uses)
            return tw_unsupported(r, "the program writes to '%s', which shares memory with '%s'",
                                  r->model->inputs.items[written].name,
                                  r->model->inputs.items[i].name);
    }
    return true;
}

static bool place_weight(tw_reader *r, int index, uint64_t version) {
    const tw_payload *payload = r->entrances.items[index].payload;
    const tw_member *member = payload->member;
    tw_model_input *input = &r->model->inputs.items[index];
    tw_tensor *tensor = &input->tensor;
    size_t size = tw_dtype_size(payload->tensor.dtype);
    int64_t span = span_of(&payload->tensor), held = (int64_t)(member->bytes / size);
    *tensor = payload->tensor;
    tensor->identity = (uintptr_t)input;
    tensor->version = version;
    if (!member->data || span == 0) return true; /* it was exported without its values */
    if (span < 0 || payload->offset > held || span > held - payload->offset)
        return tw_malformed(r, "the archive is corrupt: the weight '%s' does not fit in %s",
                            input->name, member->name);
    char *data = member->data + (size_t)payload->offset * size;
    if (!tw_input_store(r->model->graph->inputs.items[index])) {
        tensor->data = data;
        tensor->identity = (uintptr_t)data;
        tensor->is_mapped = member->is_mapped;
        return true;
    }
    if (span < tw_tensor_elements(tensor))
        return tw_unsupported(r, "the program writes to '%s', whose elements overlap", input->name);
    tensor->data = memcpy(tw_arena_alloc(&r->model->graph->arena, (size_t)span, size), data,
                          (size_t)span * size);
    return check_unshared(r, index);
}

/* An identity is an address, which a later model may have too; the time tells the two apart. */
bool tw_place_weights(tw_reader *r) {
    const uint64_t now = (uint64_t)(tw_now_ms() * 1e6);
    for (int i = 0; i < r->entrances.count; i++)
        if (r->entrances.items[i].payload && !place_weight(r, i, now)) return false;
    return true;
}
