/* A batch as a message: the counts of moves and of entries, the moves, and then each entry's five
 * numbers with its tokens and its pages. */
#include "generate/batch.h"

#include <stdlib.h>
#include <string.h>

enum { HEADER = 2, MOVE = sizeof(tw_page_move) / sizeof(int64_t), ENTRY = 5 };

static int64_t *put(int64_t *to, const void *numbers, int64_t count) {
    if (count > 0) memcpy(to, numbers, (size_t)count * sizeof *to);
    return to + count;
}

int64_t *tw_batch_encode(const tw_batch *batch, int groups, int64_t *count, tw_error *error) {
    *count = HEADER + MOVE * batch->move_count;
    for (int64_t i = 0; i < batch->entry_count; i++) {
        const int64_t length = batch->entries[i].past + batch->entries[i].count;
        *count += ENTRY + length + tw_pages_for(length) * groups;
    }
    int64_t *message = malloc((size_t)*count * sizeof *message);
    if (!message) return tw_no_memory(error);
    int64_t *next = put(message, (int64_t[]){batch->move_count, batch->entry_count}, HEADER);
    next = put(next, batch->moves, MOVE * batch->move_count);
    for (int64_t i = 0; i < batch->entry_count; i++) {
        const tw_batch_entry *e = &batch->entries[i];
        next = put(next, (int64_t[]){e->request, e->past, e->count, e->wanted, e->state}, ENTRY);
        next = put(next, e->tokens, e->past + e->count);
        next = put(next, e->pages, tw_pages_for(e->past + e->count) * groups);
    }
    return message;
}

static bool is_within(int64_t number, int64_t least, int64_t most) {
    return number >= least && number <= most;
}

static bool refuse(tw_error *error) {
    return tw_fail(error, TW_ERROR_RANK, "the first rank's message is not a step of this model");
}

bool tw_batch_decode(const int64_t *message, int64_t count, int groups, tw_batch *batch,
                     tw_error *error) {
    *batch = (tw_batch){0};
    if (count < HEADER || !is_within(message[0], 0, count) || !is_within(message[1], 1, count))
        return refuse(error);
    *batch = (tw_batch){(tw_page_move *)(message + HEADER),
                        calloc((size_t)message[1], sizeof *batch->entries), message[0], message[1]};
    if (!batch->entries) return tw_fail_memory(error);
    int64_t at = HEADER + MOVE * batch->move_count;
    for (int64_t i = 0; i < batch->entry_count; i++) {
        if (at + ENTRY > count) return refuse(error);
        const int64_t *own = message + at;
        if (!is_within(own[1], 0, count) || !is_within(own[2], 1, count) ||
            !is_within(own[3], 0, own[2]))
            return refuse(error);
        const int64_t length = own[1] + own[2];
        at += ENTRY + length + tw_pages_for(length) * groups;
        if (at > count) return refuse(error);
        batch->entries[i] = (tw_batch_entry){
            own[0], own[1], own[2], own[3], own + ENTRY, own + ENTRY + length, own[4], NULL};
    }
    return at == count || refuse(error);
}
