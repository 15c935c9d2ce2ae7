/* First fit, in the order of first use. A decoder keeps few buffers alive at once, so this is close
 * to linear, and each layer reuses the memory of the one before, which is still in the cache. */
#include "runtime/executor.h"

enum { ALIGNMENT = 64 };

static size_t end_of(const tw_buffer *buffer) {
    size_t end;
    bool overflows = __builtin_add_overflow(buffer->offset, buffer->bytes + ALIGNMENT - 1, &end);
    return (overflows ? SIZE_MAX : end) / ALIGNMENT * ALIGNMENT;
}

void tw_plan_memory(tw_schedule *schedule) {
    tw_buffer **live = TW_NEW(&schedule->arena, tw_buffer *, schedule->buffers.count);
    int live_count = 0; /* they are sorted by offset */
    for (int b = 0; b < schedule->buffers.count; b++) {
        tw_buffer *buffer = schedule->buffers.items[b];
        int kept = 0;
        for (int i = 0; i < live_count; i++)
            if (live[i]->last_step >= buffer->first_step) live[kept++] = live[i];
        live_count = kept;

        int at = 0;
        while (at < live_count && end_of(buffer) > live[at]->offset)
            buffer->offset = end_of(live[at++]);
        memmove(&live[at + 1], &live[at], (size_t)(live_count++ - at) * sizeof *live);
        live[at] = buffer;
        if (end_of(buffer) > schedule->workspace_bytes) schedule->workspace_bytes = end_of(buffer);
    }
}
