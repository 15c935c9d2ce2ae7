/* Reshaping by strides and planning memory, each against brute force on seeded cases. */
#include "helpers.h"

#include "runtime/schedule.h"
#include "runtime/views.h"

static int64_t offset_of(const tw_tensor *tensor, int64_t position) {
    int64_t offset = 0;
    for (int axis = tensor->rank - 1; axis >= 0; position /= tensor->shape[axis--])
        offset += position % tensor->shape[axis] * tensor->strides[axis];
    return offset;
}

/* Row-major but for repeats, gaps and a transpose. */
static tw_tensor random_view(uint64_t *seed) {
    tw_tensor view = {.dtype = TW_F32, .rank = random_below(seed, 5)};
    int64_t stride = 1;
    for (int axis = view.rank - 1; axis >= 0; axis--) {
        int oddity = random_below(seed, 8);
        if (oddity == 0) stride *= 2;
        view.shape[axis] = 1 + random_below(seed, 4);
        view.strides[axis] = oddity == 1 ? 0 : stride;
        stride *= view.shape[axis];
    }
    if (view.rank > 1 && random_below(seed, 3) == 0)
        tw_view_swapped(&view, 0, random_below(seed, view.rank));
    return view;
}

static tw_tensor random_shape(uint64_t *seed, int64_t elements) {
    tw_tensor target = {.dtype = TW_F32};
    for (int axes = random_below(seed, 5); axes > 0; axes--) {
        int64_t size = 1 + random_below(seed, 8);
        while (elements % size != 0)
            size--;
        target.shape[target.rank++] = size;
        elements /= size;
    }
    if (elements > 1) target.shape[target.rank++] = elements;
    return target;
}

static bool same_elements(const tw_tensor *a, const tw_tensor *b) {
    for (int64_t i = 0; i < tw_tensor_elements(a); i++)
        if (offset_of(a, i) != offset_of(b, i)) return false;
    return true;
}

/* One step along each axis fixes the only strides that could do. */
static bool some_strides_would_do(const tw_tensor *view, tw_tensor target) {
    int64_t step = 1;
    for (int axis = target.rank - 1; axis >= 0; step *= target.shape[axis--])
        target.strides[axis] = offset_of(view, step);
    return same_elements(view, &target);
}

static void a_reshape_is_a_view_exactly_when_it_can_be(void **state) {
    (void)state;
    enum { CASES = 20000 };
    uint64_t seed = 1;
    int views = 0;
    for (int i = 0; i < CASES; i++) {
        const tw_tensor view = random_view(&seed),
                        target = random_shape(&seed, tw_tensor_elements(&view));
        tw_tensor reshaped = view;
        bool is_view = tw_view_reshaped(&reshaped, &target);
        assert_int_equal(is_view, some_strides_would_do(&view, target));
        assert_true(same_elements(&view, &reshaped));
        assert_true(tw_same_extent(&reshaped, is_view ? &target : &view));
        views += is_view;
    }
    assert_in_range(views, CASES / 10, CASES * 9 / 10);
}

static void an_empty_tensor_takes_any_empty_shape(void **state) {
    (void)state;
    tw_tensor empty = TENSOR(NULL, TW_F32, 3, 0), target = TENSOR(NULL, TW_F32, 0, 5, 7);
    assert_true(tw_view_reshaped(&empty, &target));
    assert_true(tw_same_extent(&empty, &target));
}

static bool plan(void *schedule) {
    tw_plan_memory(schedule);
    return true;
}

/* Returns the size of the workspace. */
static size_t plan_buffers(tw_buffer *buffers, int count) {
    tw_buffer *list[64];
    for (int i = 0; i < count; i++)
        list[i] = &buffers[i];
    tw_schedule schedule = {.buffers = {list, count, count}};
    assert_true(tw_arena_try(&schedule.arena, plan, &schedule, &(tw_error){0}));
    tw_arena_free(&schedule.arena);
    return schedule.workspace_bytes;
}

static void live_buffers_never_overlap(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 300; round++) {
        tw_buffer buffers[40];
        for (int i = 0, step = 0; i < TW_COUNT_OF(buffers); i++, step += random_below(&seed, 2)) {
            buffers[i] = (tw_buffer){.kind = TW_BUFFER_WORKSPACE, .first_step = step};
            buffers[i].last_step = step + random_below(&seed, 8);
            if (random_below(&seed, 6) > 0) buffers[i].bytes = (size_t)random_below(&seed, 500);
        }
        size_t workspace = plan_buffers(buffers, TW_COUNT_OF(buffers));
        for (const tw_buffer *a = buffers; a < buffers + TW_COUNT_OF(buffers); a++) {
            REQUIRE(a->offset % 64 == 0 && a->offset + a->bytes <= workspace);
            for (const tw_buffer *b = buffers; b < a; b++)
                REQUIRE(b->last_step < a->first_step || a->offset + a->bytes <= b->offset ||
                        b->offset + b->bytes <= a->offset);
        }
    }
}

static void a_chain_needs_two_buffers(void **state) {
    (void)state;
    tw_buffer chain[50];
    for (int i = 0; i < TW_COUNT_OF(chain); i++)
        chain[i] = (tw_buffer){.bytes = 1024, .first_step = i, .last_step = i + 1};
    assert_int_equal(plan_buffers(chain, TW_COUNT_OF(chain)), 2048);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reshape_is_a_view_exactly_when_it_can_be),
        cmocka_unit_test(an_empty_tensor_takes_any_empty_shape),
        cmocka_unit_test(live_buffers_never_overlap),
        cmocka_unit_test(a_chain_needs_two_buffers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
