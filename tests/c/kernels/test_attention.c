/* Attention, against its formula in double precision. */
#include <float.h>

#include "harness.h"

typedef struct sizes {
    int64_t batch, heads, kv_heads, tokens, keys, depth, width;
} sizes;

typedef enum mask_kind {
    UNMASKED,
    SCATTERED, /* a random half, for each head its own; some queries see nothing */
    WINDOW,    /* the latest keys of a cache that is two thirds full, for all heads alike */
    PADDING,   /* the same keys for all queries of a batch entry, with a long gap */
    MASK_KIND_COUNT,
} mask_kind;

typedef struct problem {
    sizes size;
    tw_tensor q, k, v, mask, out;
    bool causal, blind_is_nan, coarse;
    float softcap;
} problem;

static bool is_visible(fixture *f, mask_kind kind, sizes size, int64_t row, int64_t key) {
    if (kind == SCATTERED) return row % 5 != 3 && random_below(f, 2);
    if (kind == PADDING) return key > row && (key < size.keys / 5 || key > size.keys * 3 / 4);
    int64_t position = size.keys * 2 / 3 - size.tokens + row % size.tokens;
    return key <= position && key > position - size.keys / 3 - 1;
}

static tw_tensor make_mask(fixture *f, mask_kind kind, tw_dtype dtype, sizes size) {
    shape distinct = SHAPE(size.batch, kind == SCATTERED ? size.heads : 1,
                           kind == PADDING ? 1 : size.tokens, size.keys);
    tw_tensor mask = random_tensor(f, dtype, distinct, PADDED);
    for (int64_t i = 0; i < tw_tensor_elements(&mask); i++) {
        bool visible = is_visible(f, kind, size, i / size.keys, i % size.keys);
        if (dtype == TW_BOOL)
            tw_tensor_set(&mask, i, visible);
        else if (!visible)
            tw_tensor_set(&mask, i, -INFINITY);
    }
    return broadcast(mask, SHAPE(size.batch, size.heads, size.tokens, size.keys));
}

/* The queries and the output are token-major, as in a model. */
static problem make_problem(fixture *f, tw_dtype dtype, sizes size) {
    shape q = SHAPE(size.batch, size.tokens, size.heads, size.depth);
    shape out = SHAPE(size.batch, size.tokens, size.heads, size.width);
    problem p = {.size = size};
    p.q = swap_axes(random_tensor(f, dtype, q, PADDED), 1, 2);
    p.k = random_tensor(f, dtype, SHAPE(size.batch, size.kv_heads, size.keys, size.depth), DENSE);
    p.v = random_tensor(f, dtype, SHAPE(size.batch, size.kv_heads, size.keys, size.width), PADDED);
    p.out = swap_axes(blank_tensor(f, dtype, out, PADDED), 1, 2);
    return p;
}

static float scale_of(const problem *p) {
    return 1 / sqrtf((float)p->size.depth + 1);
}

static void attend(fixture *f, const problem *p) {
    tw_attention_args args = {&p->q,
                              &p->k,
                              &p->v,
                              p->mask.rank ? &p->mask : NULL,
                              p->causal,
                              scale_of(p),
                              &p->out,
                              p->softcap,
                              .blind_is_nan = p->blind_is_nan,
                              .may_be_coarse = p->coarse};
    for (trial t = TRIAL(f, &p->out); next_trial(&t);) {
        t.machine.scratch = allocate(f, tw_attention_scratch(&t.machine, &args), 64);
        assert_true(tw_attention(&t.machine, &args));
    }
}

static double bias_at(const problem *p, int64_t row, int64_t key) {
    if (p->causal && key > row % p->size.tokens) return -INFINITY;
    if (!p->mask.rank) return 0;
    double entry = tw_tensor_get(&p->mask, row * p->size.keys + key);
    if (p->mask.dtype == TW_BOOL) return entry ? 0 : -INFINITY;
    return entry;
}

/* One query's weights over the keys `k`. Those of unseen keys are exactly 0. */
static void softmax_formula(const problem *p, int64_t row, const double *q, const double *k,
                            double *weights) {
    sizes size = p->size;
    double max = -DBL_MAX, total = 0;
    for (int64_t key = 0; key < size.keys; key++) {
        double score = 0;
        weights[key] = bias_at(p, row, key);
        for (int64_t i = 0; i < size.depth && weights[key] != -INFINITY; i++)
            score += q[i] * k[key * size.depth + i] * scale_of(p);
        weights[key] += p->softcap != 0 ? p->softcap * tanh(score / p->softcap) : score;
        max = fmax(max, weights[key]);
    }
    for (int64_t key = 0; key < size.keys; key++)
        total += weights[key] = exp(weights[key] - max);
    for (int64_t key = 0; key < size.keys && (total != 0 || p->blind_is_nan); key++)
        weights[key] /= total;
}

static void check(fixture *f, const problem *p) {
    attend(f, p);
    sizes size = p->size;
    const double *q = values_of(f, &p->q), *k = values_of(f, &p->k), *v = values_of(f, &p->v);
    const double *out = values_of(f, &p->out);
    double *weights = allocate(f, (size_t)size.keys * sizeof *weights, 16);
    for (int64_t row = 0; row < size.batch * size.heads * size.tokens; row++) {
        int64_t first_key = row / size.tokens / (size.heads / size.kv_heads) * size.keys;
        softmax_formula(p, row, q + row * size.depth, k + first_key * size.depth, weights);
        for (int64_t column = 0; column < size.width; column++) {
            double sum = 0, magnitude = 0;
            for (int64_t key = 0; key < size.keys; key++) {
                if (weights[key] == 0) continue;
                double term = weights[key] * v[(first_key + key) * size.width + column];
                sum += term;
                magnitude += fabs(term);
            }
            /* A weight that is cut to bf16 is within 2^-8 of the middle of its range, and exp
             * within 2^-13. As the total has the same errors, they scale the values' spread. */
            double spread = 0;
            for (int64_t key = 0; key < size.keys && p->coarse && p->v.dtype == TW_BF16; key++)
                if (weights[key] != 0)
                    spread += weights[key] * fabs(v[(first_key + key) * size.width + column] - sum);
            assert_rounded(out[row * size.width + column], sum,
                           32 * FLT_EPSILON * magnitude + (0x1p-8 + 0x1p-12) * spread,
                           p->out.dtype);
        }
    }
}

static void sizes_around_each_tile(void **state) {
    static const sizes CASES[] = {
        {0, 2, 1, 3, 4, 8, 8},      {1, 0, 1, 3, 4, 8, 8},    {1, 2, 1, 0, 4, 8, 8},
        {1, 2, 1, 3, 0, 8, 8},      {1, 2, 1, 3, 4, 0, 8},    {1, 2, 1, 3, 4, 8, 0},
        {1, 1, 1, 1, 1, 1, 1},      {2, 4, 2, 3, 15, 7, 17},  {1, 5, 1, 1, 63, 33, 63},
        {1, 2, 2, 7, 64, 32, 64},   {1, 3, 1, 2, 65, 16, 65}, {1, 2, 1, 1, 129, 128, 128},
        {1, 4, 1, 1, 66, 17, 80},   {1, 1, 1, 18, 30, 9, 33}, {1, 1, 1, 19, 63, 33, 65},
        {1, 4, 1, 6, 129, 64, 128}, {1, 5, 1, 4, 2, 0, 15},   {1, 4, 2, 11, 300, 3, 16},
        {2, 3, 3, 1, 700, 8, 9},  /* the keys in parts */
        {33, 1, 1, 1, 270, 2, 2}, /* enough heads for no parts */
        {1, 2, 1, 25, 420, 3, 2}, /* many rows, and the keys in parts */
        {1, 3, 1, 67, 70, 5, 3},  /* blocks of rows, and widened keys */
    };
    fixture *f = *state;
    for (size_t c = 0; c < COUNT(CASES); c++) {
        for (mask_kind kind = UNMASKED; kind < MASK_KIND_COUNT; kind++) {
            for (size_t variant = 0; variant < 2; variant++) {
                problem p = make_problem(f, FLOATS[(c + kind + variant) % 3], CASES[c]);
                tw_dtype mask_dtype = variant ? FLOATS[random_below(f, 3)] : TW_BOOL;
                if (kind != UNMASKED) p.mask = make_mask(f, kind, mask_dtype, p.size);
                p.causal = kind == UNMASKED ? variant : random_below(f, 4) == 0;
                p.softcap = random_below(f, 3) == 0 ? 1.5F : 0;
                p.blind_is_nan = p.size.keys > 0 && random_below(f, 3) == 0;
                check(f, &p);
                p.coarse = true;
                if (p.v.dtype == TW_BF16) check(f, &p);
                release(f);
            }
        }
    }
}

static void unseen_keys_have_no_effect(void **state) {
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(FLOATS); i++) {
        const int64_t width = i % 2 ? 32 : 9;
        problem p =
            make_problem(f, FLOATS[i / 2], (sizes){2, 2, 1, i < 2 ? 24 : 1, 300, width, width});
        p.mask = make_mask(f, PADDING, i % 2 ? TW_BOOL : TW_F32, p.size);
        p.coarse = i % 2;
        attend(f, &p);
        tw_tensor clean = cast(f, p.out, p.out.dtype);

        for (int64_t e = 0; e < tw_tensor_elements(&p.k); e++) {
            int64_t key = e / p.size.depth;
            if (is_visible(f, PADDING, p.size, key / p.size.keys, key % p.size.keys)) continue;
            tw_tensor_set(&p.k, e, key % 2 ? NAN : INFINITY);
            tw_tensor_set(&p.v, e, key % 3 ? NAN : -INFINITY);
        }
        attend(f, &p);
        assert_same_bits(&p.out, &clean);
    }
}

static void a_later_token_that_overflows_harms_no_earlier_one(void **state) {
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(FLOATS); i++) {
        const int64_t bad = i % 2 ? 64 : 9, tokens = i % 2 ? 70 : 10, width = 24;
        problem p = make_problem(f, FLOATS[i / 2], (sizes){1, 1, 1, tokens, tokens, 8, width});
        if (i % 2) p.v = cast(f, p.v, p.v.dtype); /* without gaps between its rows */
        p.causal = true;
        p.coarse = i % 2;
        attend(f, &p);
        const tw_tensor clean = slice(cast(f, p.out, p.out.dtype), 2, 0, bad);

        tw_tensor_set(&p.v, bad * width + width - 1, i % 3 ? INFINITY : NAN);
        attend(f, &p);
        const tw_tensor earlier = slice(p.out, 2, 0, bad);
        assert_same_bits(&earlier, &clean);
        assert_false(isfinite(tw_tensor_get(&p.out, bad * width + width - 1)));
    }
}

static void a_longer_cache_changes_no_bit(void **state) {
    fixture *f = *state;
    problem p = make_problem(f, TW_F32, (sizes){1, 4, 1, 1, 1500, 8, 8});
    p.mask = make_mask(f, WINDOW, TW_BOOL, p.size);
    attend(f, &p);
    tw_tensor padded = cast(f, p.out, TW_F32);
    p.k.shape[2] = p.v.shape[2] = p.mask.shape[3] = 1000;
    attend(f, &p);
    assert_same_bits(&p.out, &padded);
}

/* Alone, it reads the values in place, and threads share its keys. Among many, it does neither. */
static void assert_same_bits_alone(fixture *f, const problem *all) {
    attend(f, all);
    for (int64_t token = 0; token < all->size.tokens; token += 7) {
        problem one = *all;
        tw_tensor *tensors[] = {&one.q, &one.mask, &one.out, &one.k, &one.v};
        for (size_t t = 0; t < COUNT(tensors); t++) {
            *tensors[t] = slice(*tensors[t], 0, token % 2, 1);
            if (t < 3) *tensors[t] = slice(*tensors[t], 2, token, 1);
        }
        const tw_tensor among = one.out;
        one.out = blank_tensor(f, among.dtype, shape_of(&among), DENSE);
        attend(f, &one);
        assert_same_bits(&one.out, &among);
    }
    release(f);
}

static void a_query_has_the_same_bits_alone(void **state) {
    fixture *f = *state;
    for (size_t i = 0; i < 2 * COUNT(FLOATS) + 3; i++) {
        const bool coarse = i >= 2 * COUNT(FLOATS);
        const int64_t width = i % 2 ? 41 : coarse ? 80 : 64;
        problem all =
            make_problem(f, coarse ? TW_BF16 : FLOATS[i / 2], (sizes){2, 3, 1, 50, 900, 18, width});
        /* Scores that grow along the keys keep raising the maximum. */
        for (int64_t e = 0; coarse && e < tw_tensor_elements(&all.k); e++)
            tw_tensor_set(&all.k, e, tw_tensor_get(&all.k, e) * (double)(e / 18 % 900) / 30);
        all.coarse = coarse;
        all.mask = make_mask(f, i % 2 ? SCATTERED : WINDOW, i % 3 ? TW_BOOL : TW_F32, all.size);
        assert_same_bits_alone(f, &all);
    }
}

/* With heads of whole cache lines, a few coarse queries read the keys in place too. */
static void a_coarse_query_has_the_same_bits_alone(void **state) {
    fixture *f = *state;
    for (int64_t heads = 1; heads <= 7; heads++) {
        const sizes size = {
            2, heads, 1, 22, 75 + 9 * heads, heads % 2 ? 32 : 64, 32 + heads % 3 * 32};
        problem all = make_problem(f, TW_BF16, size);
        const mask_kind kind = heads % 2 ? SCATTERED : WINDOW;
        all.coarse = true;
        all.mask = make_mask(f, kind, heads % 3 ? TW_BOOL : TW_F32, size);
        assert_same_bits_alone(f, &all);
    }
}

/* A problem whose batch's two entries become sequences, with two pages each that lie crosswise in
 * one pool of bytes. */
typedef struct paged_problem {
    problem dense; /* of the same values, as floats */
    tw_tensor q, mask, expected, out, pools[2], scales[2], ends, pages;
    int64_t end_list[2], table[4];
    tw_attention_args args;
} paged_problem;

static tw_tensor joined(fixture *f, tw_tensor batched) {
    const tw_tensor by_head = swap_axes(batched, 0, 1);
    const int64_t *size = by_head.shape;
    tw_tensor all = blank_tensor(f, by_head.dtype, SHAPE(1, size[0], 2 * size[2], size[3]), DENSE);
    for (int64_t e = 0; e < tw_tensor_elements(&by_head); e++)
        tw_tensor_set(&all, e, tw_tensor_get(&by_head, e));
    return all;
}

static void make_paged(fixture *f, paged_problem *p, sizes size, mask_kind kind) {
    *p = (paged_problem){make_problem(f, TW_F32, size), .end_list = {size.tokens, 2 * size.tokens},
                         .table = {3, 0, 1, 2}};
    p->dense.mask = make_mask(f, kind, TW_BOOL, size);
    const tw_tensor *dense[] = {&p->dense.k, &p->dense.v};
    for (int i = 0; i < 2; i++) {
        const int64_t width = dense[i]->shape[3];
        p->pools[i] = random_tensor(f, TW_I8, SHAPE(1, 1, 256, width), DENSE);
        p->scales[i] = blank_tensor(f, TW_F32, SHAPE(1, 1, 256, 1), DENSE);
        for (int64_t e = 0; e < 256 * width; e++) {
            const int64_t key = e / width, slot = p->table[key / 64] * 64 + key % 64;
            tw_tensor_set(&p->scales[i], slot, ldexp(1, -6 - (int)(key % 3)));
            tw_tensor_set(dense[i], e,
                          tw_tensor_get(&p->pools[i], slot * width + e % width) *
                              tw_tensor_get(&p->scales[i], slot));
        }
    }
    check(f, &p->dense);
    p->q = joined(f, p->dense.q);
    p->mask = joined(f, p->dense.mask);
    p->expected = joined(f, p->dense.out);
    p->out = blank_tensor(f, TW_F32, shape_of(&p->expected), DENSE);
    p->ends = tw_tensor_dense(p->end_list, TW_I64, 1, (int64_t[]){2});
    p->pages = tw_tensor_dense(p->table, TW_I64, 2, (int64_t[]){2, 2});
    p->args = (tw_attention_args){
        &p->q,   &p->pools[0],     &p->pools[1], &p->mask,      .scale = scale_of(&p->dense),
        &p->out, .ends = &p->ends, &p->pages,    &p->scales[0], &p->scales[1]};
}

static bool attend_paged(fixture *f, const paged_problem *p) {
    tw_machine machine = f->machine;
    machine.scratch = allocate(f, tw_attention_scratch(&machine, &p->args), 64);
    return tw_attention(&machine, &p->args);
}

static void pages_of_bytes_match_their_floats(void **state) {
    fixture *f = *state;
    for (int64_t tokens = 1; tokens < 40; tokens += 30) {
        paged_problem p;
        make_paged(f, &p, (sizes){2, 2, 1, tokens, 128, 12, 41}, SCATTERED);
        assert_true(attend_paged(f, &p));
        assert_same_bits(&p.out, &p.expected);
        p.table[0] = 4;
        assert_false(attend_paged(f, &p));
        p.table[0] = 3;
        p.end_list[1]--;
        assert_false(attend_paged(f, &p));
    }
}

/* The values reach 2. Rounding to 16 bits moves these results by up to 2^-12, and losing a low
 * digit would move them by 2^-7. */
static void coarse_pages_of_bytes_keep_sixteen_bits(void **state) {
    fixture *f = *state;
    for (int64_t heads = 1; heads <= 7; heads++) {
        const sizes size = {
            2, heads, 1, heads % 3 ? 1 : 9, 128, heads % 2 ? 64 : 128, heads < 5 ? 64 : 192};
        paged_problem p;
        make_paged(f, &p, size, heads % 2 ? WINDOW : SCATTERED);
        p.args.may_be_coarse = true;
        assert_true(attend_paged(f, &p));
        for (int64_t e = 0; e < tw_tensor_elements(&p.out); e++)
            assert_rounded(tw_tensor_get(&p.out, e), tw_tensor_get(&p.expected, e), 0x1p-12,
                           TW_F32);

        /* The last query alone, beside one that is NaN. */
        const int64_t first = 2 * size.tokens - 2;
        const tw_tensor among = slice(p.out, 2, first + 1, 1);
        p.q = slice(p.q, 2, first, 2);
        p.mask = slice(p.mask, 2, first, 2);
        p.out = blank_tensor(f, TW_F32, SHAPE(1, heads, 2, size.width), DENSE);
        p.end_list[0] = 1;
        p.end_list[1] = 2;
        tw_tensor_set(&p.q, 5, NAN);
        assert_true(attend_paged(f, &p));
        const tw_tensor alone = slice(p.out, 2, 1, 1);
        assert_same_bits(&alone, &among);
        assert_true(isnan(tw_tensor_get(&p.out, 0)));
        release(f);
    }
}

static void a_later_scale_that_overflows_harms_no_earlier_token(void **state) {
    fixture *f = *state;
    for (int coarse = 0; coarse < 2; coarse++) {
        const sizes size = {2, 1, 1, 5, 128, 64, 64};
        paged_problem p;
        make_paged(f, &p, size, WINDOW);
        p.args.may_be_coarse = coarse;
        assert_true(attend_paged(f, &p));
        const tw_tensor clean = slice(cast(f, p.out, TW_F32), 2, 0, size.tokens - 1);

        const int64_t last = size.keys * 2 / 3 - 1; /* the key of the first sequence's last token */
        tw_tensor_set(&p.scales[1], p.table[last / 64] * 64 + last % 64, INFINITY);
        assert_true(attend_paged(f, &p));
        const tw_tensor earlier = slice(p.out, 2, 0, size.tokens - 1);
        assert_same_bits(&earlier, &clean);
        assert_false(isfinite(tw_tensor_get(&p.out, (size.tokens - 1) * size.width)));
    }
}

/* Scores that climb by less than the slack in each block, and by more. */
static void the_maximum_follows_climbing_scores(void **state) {
    fixture *f = *state;
    for (int climb = 1; climb < 40; climb *= 2) {
        problem p = make_problem(f, TW_BF16, (sizes){1, 1, 1, 2, 600, 4, 4});
        p.mask = blank_tensor(f, TW_F32, SHAPE(1, 1, 2, 600), DENSE);
        for (int64_t e = 0; e < 1200; e++)
            tw_tensor_set(&p.mask, e, (double)((e % 600 - 599) * climb) / 64);
        check(f, &p);
        p.coarse = true;
        check(f, &p);
    }
}

static void extreme_scores(void **state) {
    static const double BIASES[] = {NAN, INFINITY, 1e30, 200, -FLT_MAX};
    fixture *f = *state;
    for (size_t b = 0; b < COUNT(BIASES); b++) {
        for (int64_t key = 0; key < 300; key += 140) {
            problem p = make_problem(f, TW_F32, (sizes){1, 1, 1, 2, 300, 4, 4});
            p.mask = filled_tensor(f, TW_F32, SHAPE(1, 1, 2, 300), 0);
            tw_tensor_set(&p.mask, key, BIASES[b]);
            check(f, &p);
        }
    }

    /* The lowest float, which many models mask with, is still a score. */
    problem p = make_problem(f, TW_F32, (sizes){1, 1, 1, 1, 200, 4, 4});
    p.mask = filled_tensor(f, TW_F32, SHAPE(1, 1, 1, 200), -FLT_MAX);
    check(f, &p);
}

/* Some rows have nothing else, or under `causal` nothing else in sight, and then it is a score. */
static void the_lowest_float_masks(void **state) {
    fixture *f = *state;
    for (int i = 0; i < 8; i++) {
        problem p = make_problem(f, TW_F32, (sizes){1, 2, 1, i & 1 ? 24 : 5, 700, 4, 4});
        p.mask = make_mask(f, i & 2 ? SCATTERED : WINDOW, TW_F32, p.size);
        p.causal = i & 4;
        for (int64_t e = 0; e < tw_tensor_elements(&p.mask); e++)
            if (tw_tensor_get(&p.mask, e) == -INFINITY) tw_tensor_set(&p.mask, e, -FLT_MAX);
        check(f, &p);
        release(f);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_around_each_tile),
        cmocka_unit_test(unseen_keys_have_no_effect),
        cmocka_unit_test(a_later_token_that_overflows_harms_no_earlier_one),
        cmocka_unit_test(a_later_scale_that_overflows_harms_no_earlier_token),
        cmocka_unit_test(a_longer_cache_changes_no_bit),
        cmocka_unit_test(a_query_has_the_same_bits_alone),
        cmocka_unit_test(a_coarse_query_has_the_same_bits_alone),
        cmocka_unit_test(pages_of_bytes_match_their_floats),
        cmocka_unit_test(coarse_pages_of_bytes_keep_sixteen_bits),
        cmocka_unit_test(the_maximum_follows_climbing_scores),
        cmocka_unit_test(extreme_scores),
        cmocka_unit_test(the_lowest_float_masks),
    };
    return run_on_every_variant(tests, COUNT(tests));
}
