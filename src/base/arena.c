#include "base/arena.h"

#include <assert.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { CHUNK_BYTES = 64 << 10, HUGE_PAGE = 2 << 20 };

struct tw_chunk {
    struct tw_chunk *next;
    size_t mapped; /* its bytes, or 0 if it is from the heap */
    max_align_t memory[];
};

bool tw_arena_try(tw_arena *arena, bool (*work)(void *context), void *context, tw_error *error) {
    jmp_buf exhausted;
    jmp_buf *outer = arena->exhausted;
    if (setjmp(exhausted)) {
        arena->exhausted = outer;
        return tw_fail_memory(error);
    }
    arena->exhausted = &exhausted;
    bool done = work(context);
    arena->exhausted = outer;
    return done;
}

void tw_arena_free(tw_arena *arena) {
    while (arena->chunks) {
        struct tw_chunk *next = arena->chunks->next;
        if (arena->chunks->mapped)
            munmap(arena->chunks, arena->chunks->mapped);
        else
            free(arena->chunks);
        arena->chunks = next;
    }
    *arena = (tw_arena){0};
}

/* A large graph is walked many times, and on small pages that is mostly faults and TLB misses. */
static struct tw_chunk *map_chunk(size_t bytes) {
    bytes = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    char *start =
        mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
    const size_t lead = -(uintptr_t)start % HUGE_PAGE;
    if (lead) munmap(start, lead);
    munmap(start + lead + bytes, HUGE_PAGE - lead);
    madvise(start + lead, bytes, MADV_HUGEPAGE);
    struct tw_chunk *chunk = (struct tw_chunk *)(start + lead);
    chunk->mapped = bytes;
    return chunk;
}

static char *add_chunk(tw_arena *arena, size_t bytes) {
    const size_t whole = sizeof(struct tw_chunk) + bytes;
    struct tw_chunk *chunk = whole >= HUGE_PAGE ? map_chunk(whole) : calloc(1, whole);
    if (!chunk) longjmp(*arena->exhausted, 1);
    chunk->next = arena->chunks;
    arena->chunks = chunk;
    arena->bytes += bytes;
    return (char *)chunk->memory;
}

void *tw_arena_alloc(tw_arena *arena, size_t count, size_t size) {
    assert(arena->exhausted && "allocation outside tw_arena_try");
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        longjmp(*arena->exhausted, 1);
    bytes = (bytes + alignof(max_align_t) - 1) & ~(alignof(max_align_t) - 1);
    if (!arena->next || bytes > arena->room) {
        size_t room = arena->bytes < HUGE_PAGE ? CHUNK_BYTES : HUGE_PAGE - sizeof(struct tw_chunk);
        if (bytes > room / 8) return add_chunk(arena, bytes);
        arena->next = add_chunk(arena, room);
        arena->room = room;
    }
    arena->next += bytes;
    arena->room -= bytes;
    return arena->next - bytes;
}

void *tw_arena_copy(tw_arena *arena, const void *items, int count, size_t size) {
    void *copy = tw_arena_alloc(arena, (size_t)count, size);
    return count ? memcpy(copy, items, (size_t)count * size) : copy;
}

char *tw_arena_string(tw_arena *arena, const char *characters, size_t length) {
    return memcpy(tw_arena_alloc(arena, length + 1, 1), characters, length);
}

char *tw_arena_strdup(tw_arena *arena, const char *string) {
    return string ? tw_arena_string(arena, string, strlen(string)) : NULL;
}

void *tw_arena_grow(tw_arena *arena, void *items, int count, int *capacity, size_t size) {
    if (items && count < *capacity) return items;
    if (count > INT32_MAX / 2) longjmp(*arena->exhausted, 1);
    int larger = count ? 2 * count : 4;
    void *moved = tw_arena_alloc(arena, (size_t)larger, size);
    *capacity = larger;
    return items ? memcpy(moved, items, (size_t)count * size) : moved;
}

struct tw_table_entry {
    uint64_t hash;
    void *item;
};

static void grow_table(tw_arena *arena, tw_table *table) {
    tw_table larger = {.capacity = table->capacity ? 2 * table->capacity : 32};
    larger.entries = TW_NEW(arena, struct tw_table_entry, larger.capacity);
    for (size_t i = 0; i < table->capacity; i++) {
        if (!table->entries[i].item) continue;
        size_t at = table->entries[i].hash & (larger.capacity - 1);
        while (larger.entries[at].item)
            at = (at + 1) & (larger.capacity - 1);
        larger.entries[at] = table->entries[i];
        larger.count++;
    }
    *table = larger;
}

void **tw_table_slot(tw_arena *arena, tw_table *table, uint64_t hash, tw_table_match *matches,
                     const void *key) {
    if (2 * table->count >= table->capacity) grow_table(arena, table);
    size_t mask = table->capacity - 1;
    for (size_t at = hash & mask;; at = (at + 1) & mask) {
        struct tw_table_entry *entry = &table->entries[at];
        if (!entry->item) {
            entry->hash = hash;
            table->count++;
            return &entry->item;
        }
        if (entry->hash == hash && matches(entry->item, key)) return &entry->item;
    }
}

typedef struct named {
    const char *name;
    size_t length;
    void *value;
} named;

static bool has_name(const void *item, const void *key) {
    const named *a = item, *b = key;
    return a->length == b->length && memcmp(a->name, b->name, a->length) == 0;
}

void **tw_table_named(tw_arena *arena, tw_table *table, const char *name, size_t length) {
    named key = {.name = name, .length = length};
    void **slot = tw_table_slot(arena, table, tw_hash_bytes(name, length), has_name, &key);
    if (!*slot) {
        named *entry = TW_NEW(arena, named, 1);
        *entry = (named){.name = tw_arena_string(arena, name, length), .length = length};
        *slot = entry;
    }
    return &((named *)*slot)->value;
}

uint64_t tw_hash_bytes(const char *bytes, size_t length) {
    uint64_t hash = length, word = 0;
    for (; length >= sizeof word; bytes += sizeof word, length -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        hash = tw_hash_mix(hash, word);
    }
    for (word = 0; length > 0; length--)
        word = word << 8 | (unsigned char)bytes[length - 1];
    return tw_hash_mix(tw_hash_mix(hash, word), 0);
}
