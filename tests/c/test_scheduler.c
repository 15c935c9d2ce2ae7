/* The scheduler and its pages, without a model. A slot of the cache holds a digest of the salt and
 * the tokens up to its own, so any page that is wrongly shared, copied or taken shows. */
#include "base/arena.h"
#include "generate/scheduler.h"
#include "helpers.h"

enum { GROUPS = 3, MOST_PAGES = 64, SEQUENCES = 24, LONGEST = 400 };

typedef struct world {
    tw_scheduler scheduler;
    uint64_t slots[GROUPS][MOST_PAGES][TW_PAGE_TOKENS];
    struct sequence {
        tw_scheduled own;
        int64_t numbers[(LONGEST / TW_PAGE_TOKENS + 1) * GROUPS];
    } sequences[SEQUENCES];
    uint64_t seed;
    int64_t capacity, reused;
} world;

static void leave(world *w, tw_scheduled *own) {
    tw_scheduler_remove(&w->scheduler, own);
    tw_sequence_free(own->tokens);
    own->tokens = NULL;
}

/* Nearly all tokens are 0, so that prefixes are shared up to any place. */
static void append(world *w, tw_scheduled *own) {
    tw_error error;
    assert_true(
        tw_sequence_append(own->tokens, &(int64_t){random_below(&w->seed, 90) == 0}, 1, &error));
}

static void arrive(world *w, int64_t number) {
    struct sequence *s = &w->sequences[number];
    const int longest = 1 + random_below(&w->seed, (int)tw_min(w->capacity, LONGEST));
    const int prompt = (int)tw_max(longest - random_below(&w->seed, 70), 1);
    s->own = (tw_scheduled){.number = number,
                            .salt = {random_below(&w->seed, 5) ? 0 : 's'},
                            .tokens = tw_sequence_create(NULL, &(tw_error){0}),
                            .prompt_length = prompt,
                            .longest = longest,
                            .first_wanted = prompt - 1,
                            .pages.numbers = s->numbers};
    for (int i = 0; i < prompt; i++)
        append(w, &s->own);
    tw_scheduler_add(&w->scheduler, &s->own);
}

static void run_entry(world *w, const tw_batch_entry *entry) {
    const tw_cache_layout *layout = &w->scheduler.pool.layout;
    uint64_t digest = 1 + (uint64_t)w->sequences[entry->request].own.salt[0];
    for (int64_t i = 0; i < entry->past + entry->count; i++) {
        digest = tw_hash_mix(digest, (uint64_t)entry->tokens[i]);
        for (int group = 0; group < layout->group_count; group++) {
            const int64_t window = layout->groups[group].window;
            if (window && i <= entry->past - window) continue;
            const int64_t page = entry->pages[i / TW_PAGE_TOKENS * layout->group_count + group];
            REQUIRE(page >= 0 && page < MOST_PAGES);
            uint64_t *slot = &w->slots[group][page][i % TW_PAGE_TOKENS];
            if (i >= entry->past) *slot = digest;
            REQUIRE(*slot == digest);
        }
    }
}

static void take_step(world *w) {
    tw_batch_entry entries[SEQUENCES];
    tw_batch batch = {.entries = entries};
    tw_scheduler_plan(&w->scheduler, &batch);
    REQUIRE((batch.entry_count > 0) == (w->scheduler.first != NULL));
    if (random_below(&w->seed, 9) == 0) return; /* it never ran */
    for (const tw_page_move *move = batch.moves; move < batch.moves + batch.move_count; move++) {
        uint64_t *from = w->slots[move->group][move->from];
        if (move->to == TW_NO_PAGE)
            memset(from, 0, sizeof w->slots[0][0]);
        else
            memcpy(w->slots[move->group][move->to], from, sizeof w->slots[0][0]);
    }
    w->scheduler.pool.move_count = 0;
    for (int64_t i = 0; i < batch.entry_count; i++)
        run_entry(w, &entries[i]);
    for (int64_t i = 0; i < batch.entry_count; i++) {
        tw_scheduled *own = &w->sequences[entries[i].request].own;
        tw_scheduler_advance(&w->scheduler, own, entries[i].count);
        if (own->computed == own->longest) {
            w->reused += own->reused;
            leave(w, own);
        } else if (entries[i].wanted > 0) {
            append(w, own);
        }
    }
}

static void live(world *w) {
    tw_scheduler *s = &w->scheduler;
    s->is_paged = s->pool.shares = true;
    s->max_batch = 1 + random_below(&w->seed, 12);
    s->chunk_tokens = 1 + random_below(&w->seed, 40);
    s->pool.budget = 2 * (size_t)(GROUPS * 2 + random_below(&w->seed, MOST_PAGES - GROUPS * 2));
    s->pool.idle_limit = (size_t)random_below(&w->seed, 3) * 9;
    s->pool.layout.group_count = 1 + random_below(&w->seed, GROUPS);
    for (int group = 0; group < s->pool.layout.group_count; group++)
        s->pool.layout.groups[group] = (tw_page_group){
            random_below(&w->seed, 2) ? 1 + random_below(&w->seed, 150) : 0, 2 + (size_t)group};
    assert_true(tw_page_pool_open(&s->pool, &(tw_error){0}));
    w->capacity = tw_page_pool_capacity(&s->pool, tw_longest_chunk(s));
    for (int now = 0; now < 500 || s->first; now++) {
        REQUIRE(now < 50000);
        const int number = random_below(&w->seed, SEQUENCES);
        tw_scheduled *own = &w->sequences[number].own;
        if (!own->tokens && now < 500)
            arrive(w, number);
        else if (own->tokens && random_below(&w->seed, 4) == 0)
            leave(w, own);
        take_step(w);
        REQUIRE(s->pool.used_bytes + s->pool.idle_bytes <= s->pool.held_bytes);
        REQUIRE(s->pool.held_bytes <= s->pool.budget);
    }
    assert_int_equal(s->pool.used_bytes, 0);
    tw_page_pool_close(&s->pool);
    assert_null(s->pool.root.children);
}

static void every_sequence_reads_its_own_tokens(void **state) {
    (void)state;
    const char *wanted = getenv("TENSORWELD_TRIALS");
    int64_t reused = 0, preemptions = 0;
    for (long seed = wanted ? strtol(wanted, NULL, 10) : 100; seed > 0; seed--) {
        world *w = calloc(1, sizeof *w);
        REQUIRE(w);
        w->seed = (uint64_t)seed;
        live(w);
        reused += w->reused;
        preemptions += w->scheduler.preemptions;
        free(w);
    }
    assert_true(reused > 0 && preemptions > 0);
}

static void a_long_prompt_comes_in_chunks_beside_those_that_decode(void **state) {
    (void)state;
    world *w = calloc(1, sizeof *w);
    REQUIRE(w);
    tw_scheduler *s = &w->scheduler;
    s->is_paged = true;
    s->max_batch = s->chunk_tokens = 10;
    s->pool.budget = MOST_PAGES;
    s->pool.layout = (tw_cache_layout){1, {{.page_bytes = 1}}};
    assert_true(tw_page_pool_open(&s->pool, &(tw_error){0}));
    w->capacity = 1;
    for (int i = 0; i < 2; i++)
        arrive(w, i);
    tw_scheduled *first = &w->sequences[0].own, *second = &w->sequences[1].own;
    for (; second->first_wanted < 99; second->first_wanted++)
        append(w, second);

    tw_batch_entry entries[2];
    tw_batch batch = {.entries = entries};
    for (int round = 0; round < 2; round++) {
        tw_scheduler_plan(s, &batch);
        assert_int_equal(batch.entry_count, 2);
        assert_true(entries[0].count == 1 && entries[0].wanted == 1);
        assert_true(entries[1].count == (round ? 10 : 40) && entries[1].wanted == 0);
        tw_scheduler_advance(s, first, 1);
        tw_scheduler_advance(s, second, entries[1].count);
        append(w, first);
    }
    leave(w, first);
    leave(w, second);
    tw_page_pool_close(&s->pool);
    free(w);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_sequence_reads_its_own_tokens),
        cmocka_unit_test(a_long_prompt_comes_in_chunks_beside_those_that_decode),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
