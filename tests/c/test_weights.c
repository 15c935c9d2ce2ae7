/* What the store of packed weights remembers of them, and when it frees them. */
#include "helpers.h"

#include "runtime/weights.h"

enum { PACKED_BYTES = 4096 };

static bool count_packing(const tw_weight_key *key, tw_pages *packed, void *count) {
    memset(packed->data, 7, key->bytes);
    ++*(int *)count;
    return true;
}

/* How often a weight of two pieces, of the identities 1 and 2, had to be packed. */
static int packings_for(tw_weights *weights, float *first, float *second) {
    tw_tensor pieces[] = {tw_tensor_dense(first, TW_F32, 2, (int64_t[]){1, 1}),
                          tw_tensor_dense(second, TW_F32, 2, (int64_t[]){1, 1})};
    pieces[0].identity = 1;
    pieces[1].identity = 2;
    int count = 0;
    const tw_weight_key key = {pieces, 2, 0, PACKED_BYTES};
    REQUIRE(tw_weights_find(weights, &(tw_weight_handle){0}, &key, count_packing, &count,
                            &(tw_error){0}));
    return count;
}

static void a_moved_weight_is_not_packed_again(void **state) {
    (void)state;
    float fixed[1], before[4], after[4];
    tw_weights weights = {0};
    tw_weights_init(&weights);
    assert_int_equal(packings_for(&weights, fixed, before + 3), 1);
    tw_weights_move(&weights, 2, before, after);
    assert_int_equal(packings_for(&weights, fixed, after + 3), 0);
    assert_int_equal(packings_for(&weights, fixed, before + 3), 1);
    tw_weights_release(&weights, 0);
}

static void a_copy_that_is_released_during_a_run_outlasts_it(void **state) {
    (void)state;
    tw_tensor piece = tw_tensor_dense(&(float){0}, TW_F32, 2, (int64_t[]){1, 1});
    piece.identity = 1;
    const tw_weight_key key = {&piece, 1, 0, PACKED_BYTES};
    tw_weights weights = {0};
    tw_weights_init(&weights);
    tw_weight_handle handle = {0};
    tw_error error = {0};
    int count = 0;
    tw_weights_pin(&weights);
    const char *first = tw_weights_find(&weights, &handle, &key, count_packing, &count, &error);
    REQUIRE(first);
    assert_ptr_equal(tw_weights_find(&weights, &handle, &key, count_packing, &count, &error),
                     first);
    tw_weights_release(&weights, 1);
    assert_int_equal(tw_weights_bytes(&weights), 0);
    assert_int_equal(first[PACKED_BYTES - 1], 7);
    assert_ptr_not_equal(tw_weights_find(&weights, &handle, &key, count_packing, &count, &error),
                         first);
    assert_int_equal(count, 2);
    tw_weights_unpin(&weights);
    assert_null(weights.released);
    tw_weights_release(&weights, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_copy_that_is_released_during_a_run_outlasts_it),
        cmocka_unit_test(a_moved_weight_is_not_packed_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
