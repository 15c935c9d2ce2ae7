/* Memory that is freed all at once, and the growing arrays and hash tables that live in it.
 *
 * Allocation never returns NULL. It happens inside tw_arena_try, which it leaves directly when
 * memory runs out; code in there therefore holds no lock, and no memory but the arena's. */
#ifndef TW_BASE_ARENA_H
#define TW_BASE_ARENA_H

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Zero-initialised, it is empty. */
typedef struct tw_arena {
    struct tw_chunk *chunks;
    char *next;
    size_t room;
    size_t bytes; /* taken from the heap so far */
    jmp_buf *exhausted;
} tw_arena;

/* Returns what `work` returns, or false with `error` set if the arena could not grow. */
bool tw_arena_try(tw_arena *arena, bool (*work)(void *context), void *context, tw_error *error);
void tw_arena_free(tw_arena *arena);

/* Zeroed, and aligned for any type. */
void *tw_arena_alloc(tw_arena *arena, size_t count, size_t size) __attribute__((returns_nonnull));
void *tw_arena_copy(tw_arena *arena, const void *items, int count, size_t size);
char *tw_arena_string(tw_arena *arena, const char *characters, size_t length);
char *tw_arena_strdup(tw_arena *arena, const char *string); /* NULL stays NULL */
#define TW_NEW(arena, type, count) ((type *)tw_arena_alloc(arena, (size_t)(count), sizeof(type)))

/* A growing array; zero-initialised, it is empty. Pushing may move the items. */
#define TW_VECTOR(type)                                                                            \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses): a type cannot be parenthesised */      \
        int count, capacity;                                                                       \
    }
#define TW_PUSH(arena, vector, item)                                                               \
    ((vector).items = tw_arena_grow(arena, (vector).items, (vector).count, &(vector).capacity,     \
                                    sizeof *(vector).items),                                       \
     (vector).items[(vector).count] = (item), (vector).count++)
void *tw_arena_grow(tw_arena *arena, void *items, int count, int *capacity, size_t size)
    __attribute__((returns_nonnull));

/* A set of items that the caller hashes and compares; zero-initialised, it is empty. */
typedef struct tw_table {
    struct tw_table_entry *entries;
    size_t count, capacity;
} tw_table;

typedef bool tw_table_match(const void *item, const void *key);

/* The slot of the item that matches `key`. If there is none it holds NULL, and may be filled. */
void **tw_table_slot(tw_arena *arena, tw_table *table, uint64_t hash, tw_table_match *matches,
                     const void *key);

/* The same for a table from names to pointers. The table keeps its own copy of a name. */
void **tw_table_named(tw_arena *arena, tw_table *table, const char *name, size_t length);

static inline uint64_t tw_hash_mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

uint64_t tw_hash_bytes(const char *bytes, size_t length);

#endif
