/* The three collectives over every kind of connection, against sums taken here. */
#include "base/dtype.h"
#include "base/interval.h"
#include "ranks.h"

/* In fp32, in rank order, rounded once. */
static double sum_at(ranks *all, int64_t position) {
    float total = (float)tw_tensor_get(input_of(all, 0, 0), position);
    for (int i = 1; i < all->count; i++)
        total += (float)tw_tensor_get(input_of(all, i, 0), position);
    return tw_round_to(input_of(all, 0, 0)->dtype, total);
}

/* The outputs are the sum, this rank's block of it along the middle axis, and the joined blocks. */
static void check_collectives(ranks *all, const char *dtype, int64_t outer, int64_t size,
                              int64_t inner) {
    char text[400];
    snprintf(text, sizeof text,
             "graph { input x: %s[a, b, c]  whole = all_reduce(x, $, GROUP)"
             "  part = reduce_scatter(x, 1, $, GROUP)  joined = all_gather(part, 1, $, GROUP)"
             "  return whole, part, joined }",
             dtype);
    ranks_prepare(all, text, (int64_t[]){outer, size, inner});
    for (int i = 0; i < all->count; i++)
        fill_seeded(input_of(all, i, 0), (uint64_t)i + 1);
    ranks_run(all);

    const tw_tensor *sum = output_of(all, 0, 0);
    for (int64_t at = 0; at < outer * size * inner; at++)
        REQUIRE(tw_tensor_get(sum, at) == sum_at(all, at));
    for (int i = 0; i < all->count; i++) {
        REQUIRE(same_bits(output_of(all, i, 0), sum) && same_bits(output_of(all, i, 2), sum));
        const tw_interval block = tw_block_of(size, all->count, i);
        const int64_t run = tw_length(block) * inner;
        assert_int_equal(output_of(all, i, 1)->shape[1], tw_length(block));
        for (int64_t at = 0; at < outer * run; at++)
            REQUIRE(tw_tensor_get(output_of(all, i, 1), at) ==
                    tw_tensor_get(sum, (at / run * size + block.begin) * inner + at % run));
    }
}

static void sums_and_blocks_are_right_on_every_connection(void **state) {
    (void)state;
    for (connection how = 0; how < CONNECTION_COUNT; how++) {
        for (int count = 1; count <= 4; count++) {
            ranks all;
            ranks_start(&all, count, how, NULL);
            check_collectives(&all, "bf16", 1, 7, 33);
            check_collectives(&all, "f16", 3, 2, 5); /* some blocks are empty */
            check_collectives(&all, "f32", 2, 0, 5);
            check_collectives(&all, "f32", 5, 1001, 7); /* in several messages */
            ranks_stop(&all);
        }
    }
}

static void threads_change_no_bit(void **state) {
    (void)state;
    ranks all;
    ranks_start(&all, 2, IN_PROCESS, (tw_option[]){{"threads", "3"}, {0}});
    check_collectives(&all, "bf16", 1, 130, 1024);
    ranks_stop(&all);
}

/* 1 + 2^-8 + 2^-8 is 1 if each step rounds to bf16. */
static void a_sum_rounds_once(void **state) {
    (void)state;
    ranks all;
    ranks_start(&all, 3, IN_PROCESS, NULL);
    ranks_prepare(&all, "graph { input x: bf16[40]  y = all_reduce(x, $, GROUP)  return y }", NULL);
    for (int i = 0; i < 3; i++)
        fill_with(input_of(&all, i, 0), i ? 0x1p-8 : 1);
    ranks_run(&all);
    REQUIRE(tw_tensor_get(output_of(&all, 2, 0), 39) == 1 + 0x1p-7);
    ranks_stop(&all);
}

static void ranks_of_one_host_send_next_to_nothing(void **state) {
    (void)state;
    for (connection how = SHARED_MEMORY; how <= MESSAGES; how++) {
        ranks all;
        ranks_start(&all, 2, how, NULL);
        check_collectives(&all, "f32", 1, 100, 100);
        assert_int_equal(all.sockets[0].bytes_sent < 100, how == SHARED_MEMORY);
        ranks_stop(&all);
    }
}

static void groups_may_be_parts_of_the_world_in_any_order(void **state) {
    (void)state;
    static const char *const PAIRS[] = {"[2, 0]", "[1, 3]"};
    for (connection how = SHARED_MEMORY; how < CONNECTION_COUNT; how++) {
        ranks all;
        ranks_start(&all, 4, how, NULL);
        for (int i = 0; i < 4; i++) {
            char text[200];
            snprintf(text, sizeof text,
                     "graph { input x: f32[1]  pair = all_gather(x, 0, $, %s)"
                     "  y = all_reduce(pair, $, GROUP)  return pair, y }",
                     PAIRS[i % 2]);
            rank_prepare(&all.each[i], i, 4, text, NULL);
            fill_with(input_of(&all, i, 0), 1 << i);
        }
        ranks_run(&all);
        assert_floats(output_of(&all, 0, 0)->data, 4, 1);
        assert_floats(output_of(&all, 3, 0)->data, 2, 8);
        assert_floats(output_of(&all, 1, 1)->data, 12, 18);
        ranks_stop(&all);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sums_and_blocks_are_right_on_every_connection),
        cmocka_unit_test(threads_change_no_bit),
        cmocka_unit_test(a_sum_rounds_once),
        cmocka_unit_test(ranks_of_one_host_send_next_to_nothing),
        cmocka_unit_test(groups_may_be_parts_of_the_world_in_any_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
