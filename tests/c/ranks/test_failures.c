/* Nothing hangs: each way in which ranks can disagree or be lost ends in an error on all. */
#include <dirent.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ranks.h"

static const char SUM[] = "graph { input x: f32[n]  input i: i64[1]  x = gather(x, 0, [i])"
                          "  x = expand(x, [n])  y = all_reduce(x, $, GROUP)  return y }";
static const int64_t EIGHT[] = {8};

static void other_options_are_an_error_on_every_rank(void **state) {
    (void)state;
    for (connection how = SHARED_MEMORY; how < CONNECTION_COUNT; how++) {
        ranks all;
        tw_error error;
        ranks_start(&all, 3, how, NULL);
        tw_engine_free(all.each[1].engine);
        all.each[1].engine =
            ENGINE({"enable_sp", "false"}, {"shared_memory", how == MESSAGES ? "false" : "true"});
        tw_transport transport = sockets_transport(&all.sockets[1], 1, 3);
        REQUIRE(tw_engine_join(all.each[1].engine, &transport, &error));
        ranks_prepare(&all, SUM, EIGHT);
        ranks_try(&all);
        for (int i = 0; i < 3; i++)
            assert_error(&all.each[i].error, TW_ERROR_RANK, "has other options");
        ranks_stop(&all);
    }
}

static void other_sizes_are_an_error_on_every_rank(void **state) {
    (void)state;
    for (connection how = 0; how < CONNECTION_COUNT; how++) {
        ranks all;
        ranks_start(&all, 3, how, NULL);
        ranks_prepare(&all, SUM, EIGHT);
        rank_prepare(&all.each[0], 0, 3, SUM, (int64_t[]){100000});
        ranks_try(&all);
        for (int i = 0; i < 3; i++)
            assert_error(&all.each[i].error, TW_ERROR_RANK, "another graph, or other sizes");
        ranks_stop(&all);
    }
}

static void ranks_that_share_memory_go_on_after_a_failed_call(void **state) {
    (void)state;
    for (connection how = IN_PROCESS; how <= SHARED_MEMORY; how++) {
        ranks all;
        ranks_start(&all, 3, how, NULL);
        ranks_prepare(&all, SUM, (int64_t[]){100000});
        for (int culprit = 0; culprit < 3; culprit++) {
            fill_with(input_of(&all, culprit, 1), -7);
            ranks_try(&all);
            for (int i = 0; i < 3; i++)
                assert_error(&all.each[i].error, i == culprit ? TW_ERROR_INDEX : TW_ERROR_RANK,
                             i == culprit ? "index -7" : "has failed in this call");
            fill_with(input_of(&all, culprit, 1), 0);
            for (int i = 0; i < 3; i++)
                tw_tensor_set(input_of(&all, i, 0), 0, culprit + i);
            ranks_run(&all);
            REQUIRE(tw_tensor_get(output_of(&all, 0, 0), 99999) == 3 * culprit + 3);
        }
        ranks_stop(&all);
    }
}

static void a_rank_that_never_comes_meets_the_deadline(void **state) {
    (void)state;
    const connection ways[] = {IN_PROCESS, MESSAGES};
    for (int way = 0; way < 2; way++) {
        ranks all;
        ranks_start(&all, 2, ways[way], (tw_option[]){{"timeout", "1"}, {0}});
        rank_prepare(&all.each[0], 0, 2, SUM, EIGHT);
        ranks_try(&all);
        assert_error(&all.each[0].error, TW_ERROR_RANK, "did not answer within 1 s");
        ranks_try(&all);
        assert_error(&all.each[0].error, TW_ERROR_RANK, "earlier");
        ranks_stop(&all);
    }
}

static int count_entries(const char *folder) {
    DIR *listing = opendir(folder);
    REQUIRE(listing);
    int count = 0;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

/* The last of three processes runs once, and is killed; the deadline is too far to explain more. */
static int survive(ranks *all, int number) {
    rank *own = &all->each[number];
    for (int i = 0; i < all->count; i++)
        if (i != number) sockets_close(&all->sockets[i]);
    if (!call_run(&own->call, own->program, NULL, &own->error)) return 1;
    if (number == 2) raise(SIGKILL);
    return call_run(&own->call, own->program, NULL, &own->error) ||
           own->error.status != TW_ERROR_RANK;
}

static void a_killed_process_is_noticed_and_leaves_nothing(void **state) {
    (void)state;
    for (connection how = SHARED_MEMORY; how < CONNECTION_COUNT; how++) {
        const int files = count_entries("/proc/self/fd");
        ranks all;
        ranks_start(&all, 3, how, (tw_option[]){{"timeout", "100000"}, {0}});
        ranks_prepare(&all, SUM, EIGHT);
        pid_t children[3] = {0};
        for (int i = 1; i < 3; i++) {
            children[i] = fork();
            if (children[i] == 0) _exit(survive(&all, i));
        }
        assert_int_equal(survive(&all, 0), 0);
        if (how == SHARED_MEMORY) assert_error(&all.each[0].error, TW_ERROR_RANK, "has exited");
        ranks_stop(&all);

        int status;
        REQUIRE(waitpid(children[1], &status, 0) > 0 && WIFEXITED(status) && !WEXITSTATUS(status));
        REQUIRE(waitpid(children[2], &status, 0) > 0 && WIFSIGNALED(status));
        assert_int_equal(count_entries("/proc/self/fd"), files);
        char line[512];
        FILE *maps = fopen("/proc/self/maps", "r");
        REQUIRE(maps);
        while (how == SHARED_MEMORY && fgets(line, sizeof line, maps))
            REQUIRE(!strstr(line, "memfd:tensorweld"));
        fclose(maps);
    }
}

static void a_graph_needs_the_ranks_that_it_names(void **state) {
    (void)state;
    rank alone = {.engine = ENGINE({"threads", "1"})};
    rank_prepare(&alone, 0, 2, SUM, EIGHT);
    REQUIRE(!call_run(&alone.call, alone.program, NULL, &alone.error));
    assert_error(&alone.error, TW_ERROR_RANK, "no other ranks here");
    call_free(&alone.call);
    tw_program_free(alone.program);
    tw_engine_free(alone.engine);

    ranks all;
    ranks_start(&all, 2, MESSAGES, NULL);
    rank_prepare(&all.each[0], 1, 2, SUM, EIGHT);
    rank_prepare(&all.each[1], 1, 3, SUM, EIGHT);
    ranks_try(&all);
    assert_error(&all.each[0].error, TW_ERROR_RANK, "is for rank 1, but runs on rank 0");
    assert_error(&all.each[1].error, TW_ERROR_RANK, "needs rank 2, but there are 2");

    tw_error error;
    tw_transport transport = sockets_transport(all.sockets, 0, 3);
    REQUIRE(!tw_engine_join(all.each[0].engine, &transport, &error));
    assert_error(&error, TW_ERROR_INPUT, "already joined");
    tw_engine *pair = ENGINE({"tp", "2"});
    REQUIRE(!tw_engine_join(pair, &transport, &error));
    assert_error(&error, TW_ERROR_OPTION, "tp=2 does not divide the number of processes, 3");
    tw_engine_free(pair);
    ranks_stop(&all);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(other_options_are_an_error_on_every_rank),
        cmocka_unit_test(other_sizes_are_an_error_on_every_rank),
        cmocka_unit_test(ranks_that_share_memory_go_on_after_a_failed_call),
        cmocka_unit_test(a_rank_that_never_comes_meets_the_deadline),
        cmocka_unit_test(a_killed_process_is_noticed_and_leaves_nothing),
        cmocka_unit_test(a_graph_needs_the_ranks_that_it_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
