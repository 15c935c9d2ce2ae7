/* What the store of packed weights remembers of their order and their addresses. */
#include "helpers.h"

#include "runtime/weights.h"

enum { PACKED_BYTES = 4096 };

static bool pack_nothing(const tw_weight_key *key, tw_pages *packed, void *context) {
    (void)key, (void)packed, (void)context;
    return true;
}

typedef struct use {
    const void *packed, *successor;
} use;

static use use_weight(tw_weights *weights, uint64_t identity, int rank) {
    static float element;
    tw_tensor piece = tw_tensor_dense(&element, TW_F32, rank, (int64_t[]){1, 1, 1});
    piece.identity = identity;
    tw_error error = {0};
    const tw_weight_key key = {&piece, 1, 0, PACKED_BYTES};
    const void *packed = tw_weights_lock(weights, &key, pack_nothing, NULL, &error);
    REQUIRE(packed);
    const use found = {packed, tw_weights_successor(weights).data};
    tw_weights_unlock(weights);
    return found;
}

static void the_successor_is_what_came_next_the_last_time(void **state) {
    (void)state;
    tw_weights weights = {0};
    tw_weights_init(&weights);
    assert_null(use_weight(&weights, 1, 2).successor);
    const void *second = use_weight(&weights, 2, 2).packed;
    assert_ptr_equal(use_weight(&weights, 1, 2).successor, second);
    const void *third = use_weight(&weights, 3, 2).packed;
    assert_ptr_equal(use_weight(&weights, 1, 2).successor, third);

    use_weight(&weights, 4, 3); /* a stack of experts */
    assert_null(use_weight(&weights, 1, 2).successor);
    tw_weights_release(&weights, 0);
}

static void a_released_weight_gets_no_successor(void **state) {
    (void)state;
    tw_weights weights = {0};
    tw_weights_init(&weights);
    use_weight(&weights, 1, 2);
    tw_weights_release(&weights, 1);
    use_weight(&weights, 2, 2);
    assert_null(use_weight(&weights, 1, 2).successor);
    tw_weights_release(&weights, 0);
}

static bool count_packing(const tw_weight_key *key, tw_pages *packed, void *count) {
    (void)key, (void)packed;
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
    REQUIRE(tw_weights_lock(weights, &key, count_packing, &count, &(tw_error){0}));
    tw_weights_unlock(weights);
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_successor_is_what_came_next_the_last_time),
        cmocka_unit_test(a_released_weight_gets_no_successor),
        cmocka_unit_test(a_moved_weight_is_not_packed_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
