#include "kernels/recurrent/sequences.h"

bool tw_states_are_valid(const tw_states *states, int64_t tokens) {
    if (!states->ends) return true;
    const int64_t *ends = states->ends->data, *slots = states->slots ? states->slots->data : NULL;
    int64_t last = 0;
    for (int64_t i = 0; i < states->ends->shape[0]; last = ends[i++]) {
        const int64_t slot = slots ? slots[i] : i;
        if (ends[i] < last || slot < 0 || slot >= states->pool->shape[0]) return false;
        for (int64_t earlier = 0; slots && earlier < i; earlier++)
            if (slots[earlier] == slot) return false;
    }
    return last == tokens;
}

tw_carried tw_carried_at(const tw_states *states, const tw_tensor *x, int64_t sequence) {
    const int64_t slot = states->slots ? ((int64_t *)states->slots->data)[sequence] : sequence;
    const tw_span state = tw_span_at(tw_span_of(states->pool), slot * states->pool->strides[0]);
    if (!states->ends) return (tw_carried){sequence, {0, x->shape[1]}, state};
    const int64_t *ends = states->ends->data;
    return (tw_carried){0, {sequence ? ends[sequence - 1] : 0, ends[sequence]}, state};
}
