/* The KV cache: dense buffers that a step writes in place, and how any such buffers grow. */
#include "generate/kv_cache.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "runtime/system.h"

enum { BATCH, HEADS, TOKENS, SIZE, AXES };
enum { BLOCK_TOKENS = 256 };

struct tw_kv_cache {
    tw_kv_cache_info info;
    int state_count;      /* they follow the buffers */
    int64_t state_length; /* the tokens that the states have seen; -1 within a step */
    struct buffer {
        tw_tensor tensor;
        tw_pages pages;
    } buffers[];
};

/* By a quarter, in whole blocks: few moves, and little memory unused. */
int64_t tw_kv_capacity(int64_t length, int64_t capacity) {
    return length < capacity ? capacity : ((length + length / 4) / BLOCK_TOKENS + 1) * BLOCK_TOKENS;
}

typedef struct move {
    const tw_tensor *to, *from;
    int64_t first; /* the place in `to` of the first token */
    _Atomic int64_t next_head;
} move;

static char *token_at(const tw_tensor *buffer, int64_t head, int64_t token) {
    const int64_t *strides = buffer->strides, heads = buffer->shape[HEADS];
    const int64_t offset =
        head / heads * strides[BATCH] + head % heads * strides[HEADS] + token * strides[TOKENS];
    return (char *)buffer->data + (size_t)offset * tw_dtype_size(buffer->dtype);
}

static void move_heads(void *argument) {
    move *m = argument;
    const int64_t *shape = m->from->shape;
    const size_t bytes = (size_t)(shape[TOKENS] * shape[SIZE]) * tw_dtype_size(m->from->dtype);
    for (int64_t head; bytes > 0 && (head = m->next_head++) < shape[BATCH] * shape[HEADS];)
        memcpy(token_at(m->to, head, m->first), token_at(m->from, head, 0), bytes);
}

static bool is_buffer_like(const tw_tensor *t, const tw_tensor *other) {
    return t->rank == AXES && t->dtype == other->dtype && t->shape[BATCH] == other->shape[BATCH] &&
           t->shape[HEADS] == other->shape[HEADS] && t->shape[SIZE] == other->shape[SIZE] &&
           (t->shape[SIZE] < 2 || t->strides[SIZE] == 1) &&
           (t->shape[TOKENS] < 2 || !t->shape[SIZE] || t->strides[TOKENS] == t->shape[SIZE]);
}

bool tw_kv_move(const tw_tensor *to, const tw_tensor *from, int64_t length, const tw_host *host,
                int threads, tw_error *error) {
    tw_error_clear(error);
    if (!is_buffer_like(to, from) || !is_buffer_like(from, to) || length < from->shape[TOKENS] ||
        length > to->shape[TOKENS])
        return tw_fail(error, TW_ERROR_INPUT, "a KV cache's tokens do not fit their new buffer");
    move m = {to, from, length - from->shape[TOKENS], 0};
    if (host && host->fork)
        host->fork(host->context, threads, move_heads, &m);
    else
        move_heads(&m);
    return true;
}

static tw_pages allocate(tw_dtype dtype, int rank, const int64_t *shape) {
    size_t bytes = tw_dtype_size(dtype);
    for (int axis = 0; axis < rank; axis++)
        if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) bytes = SIZE_MAX;
    return tw_pages_allocate(bytes);
}

static bool add_state(tw_kv_cache *cache, tw_tensor type, tw_error *error) {
    type.shape[BATCH] = cache->info.batch;
    const tw_pages pages = allocate(type.dtype, type.rank, type.shape);
    if (!pages.data) return tw_fail_memory(error);
    cache->buffers[cache->info.buffer_count + cache->state_count++] =
        (struct buffer){tw_tensor_dense(pages.data, type.dtype, type.rank, type.shape), pages};
    cache->info.bytes += pages.bytes;
    return true;
}

tw_kv_cache *tw_kv_cache_with_states(const tw_tensor *types, int buffers, int states, int64_t batch,
                                     tw_error *error) {
    tw_error_clear(error);
    if (batch < 1 || batch > INT32_MAX) {
        tw_error_set(error, TW_ERROR_INPUT, "a batch cannot have %" PRId64 " sequences", batch);
        return NULL;
    }
    tw_kv_cache *cache =
        calloc(1, sizeof *cache + (size_t)(buffers + states) * sizeof *cache->buffers);
    if (!cache) return tw_no_memory(error);
    cache->info = (tw_kv_cache_info){.buffer_count = buffers, .batch = batch};
    for (int i = 0; i < buffers; i++) {
        const int64_t shape[] = {batch, types[i].shape[HEADS], 0, types[i].shape[SIZE]};
        cache->buffers[i].tensor = tw_tensor_dense(NULL, types[i].dtype, AXES, shape);
    }
    for (int i = 0; i < states; i++) {
        if (add_state(cache, types[buffers + i], error)) continue;
        tw_kv_cache_free(cache);
        return NULL;
    }
    return cache;
}

tw_kv_cache *tw_kv_cache_create(const tw_tensor *types, int count, int64_t batch, tw_error *error) {
    return tw_kv_cache_with_states(types, count, 0, batch, error);
}

void tw_kv_cache_free(tw_kv_cache *cache) {
    for (int i = 0; cache && i < cache->info.buffer_count + cache->state_count; i++)
        tw_pages_free(&cache->buffers[i].pages);
    free(cache);
}

static bool grow(tw_kv_cache *cache, struct buffer *buffer, int64_t capacity, tw_error *error) {
    tw_tensor held = buffer->tensor;
    held.shape[TOKENS] = cache->info.length;
    const int64_t shape[] = {held.shape[BATCH], held.shape[HEADS], capacity, held.shape[SIZE]};
    const tw_pages pages = allocate(held.dtype, AXES, shape);
    if (!pages.data)
        return tw_fail(error, TW_ERROR_MEMORY, "out of memory for a cache of %" PRId64 " tokens",
                       capacity);
    const tw_tensor larger = tw_tensor_dense(pages.data, held.dtype, AXES, shape);
    move_heads(&(move){.to = &larger, .from = &held});
    cache->info.bytes += pages.bytes - buffer->pages.bytes;
    tw_pages_free(&buffer->pages);
    *buffer = (struct buffer){larger, pages};
    return true;
}

/* One buffer at a time, so that the old cache and the new are never both whole. Those that have
 * grown before a failure are simply larger than they need be. */
bool tw_kv_cache_reserve(tw_kv_cache *cache, int64_t length, tw_error *error) {
    tw_error_clear(error);
    if (length > INT64_MAX / 2) return tw_fail_memory(error);
    const int64_t capacity = tw_kv_capacity(length, cache->info.capacity);
    for (int i = 0; capacity > cache->info.capacity && i < cache->info.buffer_count; i++)
        if (!grow(cache, &cache->buffers[i], capacity, error)) return false;
    cache->info.capacity = capacity;
    return true;
}

tw_tensor tw_kv_cache_buffer(const tw_kv_cache *cache, int index) {
    tw_tensor buffer = cache->buffers[index].tensor;
    buffer.shape[TOKENS] = cache->info.capacity;
    return buffer;
}

void tw_kv_cache_set_length(tw_kv_cache *cache, int64_t length) {
    if (length >= 0 && length <= cache->info.capacity) cache->info.length = length;
}

tw_kv_cache_info tw_kv_cache_describe(const tw_kv_cache *cache) {
    return cache->info;
}

int tw_kv_cache_state_count(const tw_kv_cache *cache) {
    return cache->state_count;
}

tw_tensor tw_kv_cache_state(const tw_kv_cache *cache, int index) {
    return cache->buffers[cache->info.buffer_count + index].tensor;
}

int64_t tw_kv_cache_begin_step(tw_kv_cache *cache) {
    const bool goes_on = cache->state_count == 0 || cache->state_length == cache->info.length;
    cache->state_length = -1;
    for (int i = 0; !goes_on && i < cache->state_count; i++) {
        const tw_tensor state = tw_kv_cache_state(cache, i);
        memset(state.data, 0, (size_t)tw_tensor_elements(&state) * tw_dtype_size(state.dtype));
    }
    return goes_on ? cache->info.length : 0;
}

void tw_kv_cache_end_step(tw_kv_cache *cache, int64_t length) {
    cache->info.length = cache->state_length = length;
}
