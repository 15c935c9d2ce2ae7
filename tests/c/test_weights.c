/* What the store of packed weights remembers of their order. */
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_successor_is_what_came_next_the_last_time),
        cmocka_unit_test(a_released_weight_gets_no_successor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
