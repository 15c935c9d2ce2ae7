/* The options, which are the same in C, in Python and on the command line. */
#include <errno.h>
#include <stdlib.h>

#include "base/file.h"
#include "engine/engine.h"

enum { MAX_THREADS = 1024, DEFAULT_TIMEOUT = 120, MAX_TIMEOUT = 1000000 };

/* A little under what llama.cpp's smallest 4-bit mixes take, which give some layers more bits. */
static const double DEFAULT_BITS = 4.55;

typedef struct known_option known_option;

typedef struct setting {
    tw_engine *engine;
    const known_option *option;
    const char *value;
    tw_error *error;
} setting;

struct known_option {
    const char *key;
    bool (*apply)(const setting *s);
    const char *detail;
    bool accumulates;       /* otherwise the last one given counts */
    bool is_for_scheme;     /* it is a setting of `quantize` */
    tw_threshold threshold; /* that set_fusion or set_threshold works on */
};

static bool refuse(const setting *s, const char *expected) {
    return tw_fail(s->error, TW_ERROR_OPTION, "the option %s takes %s, not '%s'", s->option->key,
                   expected, s->value);
}

/* Reads a positive integer, and moves `*text` past it. */
static bool read_count(const char **text, int64_t *count) {
    char *end;
    errno = 0;
    *count = strtoll(*text, &end, 10);
    bool read = end != *text && errno == 0 && *count > 0;
    *text = end + strspn(end, " ");
    return read;
}

static bool is_count(const char *text, int64_t *count) {
    return read_count(&text, count) && !*text;
}

static bool set_threads(const setting *s) {
    int64_t threads;
    if (!is_count(s->value, &threads) || threads > MAX_THREADS)
        return refuse(s, "an integer from 1 to 1024");
    s->engine->threads = (int)threads;
    return true;
}

static bool load_rules(const setting *s) {
    size_t length;
    char *text = tw_read_file(s->value, &length, s->error);
    bool added =
        text && tw_pipeline_add_rules(&s->engine->pipeline, text, length, s->value, s->error);
    free(text);
    return added;
}

static bool disable_all(const setting *s, const char *names) {
    for (names += strspn(names, ", "); *names; names += strspn(names, ", ")) {
        size_t length = strcspn(names, ", ");
        if (!tw_pipeline_disable(&s->engine->pipeline, names, length, s->error)) return false;
        names += length;
    }
    return true;
}

static bool disable(const setting *s) {
    return disable_all(s, s->value);
}

/* "1-512,513-": each start, and the count after each end, starts a range. */
static bool set_ranges(const setting *s) {
    tw_pipeline *pipeline = &s->engine->pipeline;
    for (const char *text = s->value; *text; text += *text == ',') {
        int64_t first, last = INT64_MAX;
        bool valid = read_count(&text, &first);
        if (valid && *text == '-') {
            text++;
            if (*text && *text != ',') valid = read_count(&text, &last);
        }
        if (!valid || last < first || (*text && *text != ','))
            return refuse(s, "ranges of token counts such as 1-512,513-");
        tw_pipeline_start_range(pipeline, first, s->error);
        if (last < INT64_MAX) tw_pipeline_start_range(pipeline, last + 1, s->error);
    }
    return !tw_failed(s->error);
}

static bool read_flag(const setting *s, bool *flag) {
    *flag = !strcasecmp(s->value, "true") || !strcmp(s->value, "1");
    return *flag || !strcasecmp(s->value, "false") || !strcmp(s->value, "0") ||
           refuse(s, "true or false");
}

/* The detail lists what `false` disables. */
static bool set_switch(const setting *s) {
    bool on;
    return read_flag(s, &on) && (on || disable_all(s, s->option->detail));
}

static bool read_scheme(const setting *s, const tw_scheme **scheme) {
    *scheme = tw_find_scheme(s->value);
    if (*scheme || !strcmp(s->value, "none")) return true;
    char names[200];
    tw_text text = tw_text_over(names, sizeof names);
    for (const tw_scheme *known = TW_SCHEMES; known->name; known++)
        tw_text_printf(&text, "%s, ", known->name);
    tw_text_add(&text, "or none");
    return refuse(s, names);
}

bool tw_scheme_rotates(const char *name) {
    const tw_scheme *scheme = tw_find_scheme(name);
    return scheme && scheme->rotates;
}

static bool set_scheme(const setting *s) {
    tw_quantisation *settings = &s->engine->pipeline.quantisation;
    if (!read_scheme(s, &settings->scheme)) return false;
    settings->head = settings->scheme ? settings->scheme->head : NULL;
    /* There it is a small part of the work, and would be the largest part of the error. */
    settings->encoder_decoder_head = tw_scheme_rotates(s->value) ? NULL : settings->head;
    settings->bits = DEFAULT_BITS;
    return true;
}

/* The options that follow refine a scheme, and would do nothing without one. */
static tw_quantisation *refined(const setting *s) {
    if (s->engine->pipeline.quantisation.scheme) return &s->engine->pipeline.quantisation;
    tw_error_set(s->error, TW_ERROR_OPTION, "the option %s needs quantize", s->option->key);
    return NULL;
}

/* The detail says which schemes the option is for. */
static bool suits_scheme(const setting *s, bool suits) {
    return suits || tw_fail(s->error, TW_ERROR_OPTION, "%s=%s is only for %s", s->option->key,
                            s->value, s->option->detail);
}

/* A stored calibration holds no static scales, and a head alone has no budget to share. */
static bool check_head(const setting *s, const tw_scheme *layers, const tw_scheme *head) {
    const bool is_static = head && head->activations == TW_QUANTISER_STATIC;
    if (!(layers->widest ? is_static : head && head->widest)) return true;
    return tw_fail(s->error, TW_ERROR_OPTION, "quantize_head=%s does not go with quantize=%s",
                   s->value, layers->name);
}

static bool set_head(const setting *s) {
    tw_quantisation *settings = refined(s);
    tw_error ignored = {0};
    bool same;
    if (!settings) return false;
    if (read_flag(&(setting){s->engine, s->option, s->value, &ignored}, &same))
        settings->head = same ? settings->scheme : NULL;
    else if (!read_scheme(s, &settings->head) || !check_head(s, settings->scheme, settings->head))
        return false;
    settings->encoder_decoder_head = settings->head;
    return true;
}

static bool set_group_size(const setting *s) {
    tw_quantisation *settings = refined(s);
    return settings &&
           ((is_count(s->value, &settings->group_size) && settings->group_size % 2 == 0) ||
            refuse(s, "a positive even integer")) &&
           suits_scheme(s, !settings->scheme->rotates);
}

static bool set_bits(const setting *s) {
    tw_quantisation *settings = refined(s);
    if (!settings) return false;
    char *end;
    settings->bits = tw_parse_float(s->value, &end);
    if (*end || !(settings->bits >= 4 && settings->bits <= 8))
        return refuse(s, "a number from 4 to 8");
    return suits_scheme(s, settings->scheme->widest);
}

static bool set_activation_scales(const setting *s) {
    tw_quantisation *settings = refined(s);
    if (!settings) return false;
    settings->per_tensor = !strcmp(s->value, "tensor");
    if (!settings->per_tensor && strcmp(s->value, "token") != 0 &&
        !is_count(s->value, &settings->activation_group_size))
        return refuse(s, "token, tensor or the size of a group");
    return suits_scheme(s, settings->scheme->activations == TW_QUANTISER_SYMMETRIC &&
                               !settings->scheme->rotates);
}

static bool set_asymmetric(const setting *s) {
    tw_quantisation *settings = refined(s);
    if (!settings || !read_flag(s, &settings->asymmetric)) return false;
    return !settings->asymmetric ||
           suits_scheme(s, settings->scheme->activations == TW_QUANTISER_SYMMETRIC &&
                               settings->scheme->format->has_offsets &&
                               !settings->scheme->rotates && !settings->activation_group_size);
}

static bool add_pattern(const setting *s, char **patterns) {
    tw_text joined = {0};
    tw_text_printf(&joined, "%s,%s", *patterns ? *patterns : "", s->value);
    free(*patterns);
    *patterns = tw_text_finish(&joined, s->error);
    return *patterns != NULL;
}

static bool add_skipped(const setting *s) {
    return refined(s) && add_pattern(s, &s->engine->pipeline.quantisation.skipped);
}

static bool add_head_name(const setting *s) {
    return add_pattern(s, &s->engine->pipeline.quantisation.head_names);
}

static bool refuse_calibration(const setting *s) {
    return tw_fail(
        s->error, TW_ERROR_OPTION,
        "calibration inputs have to be run: give them to tensorweld.compile, or in C see "
        "tw_engine_calibrate");
}

static bool set_tp(const setting *s) {
    int64_t ranks;
    if (!is_count(s->value, &ranks) || ranks > TW_MAX_GROUP)
        return refuse(s, "an integer from 1 to 64");
    s->engine->pipeline.parallelism.tp = (int)ranks;
    return true;
}

static bool set_timeout(const setting *s) {
    return (is_count(s->value, &s->engine->timeout) && s->engine->timeout <= MAX_TIMEOUT) ||
           refuse(s, "a whole number of seconds, from 1 to 1000000");
}

static bool set_compact_weights(const setting *s) {
    return read_flag(s, &s->engine->switches.compacts_weights);
}

static bool set_absorb(const setting *s) {
    return !strcmp(s->value, "auto") ||
           (read_flag(s, &s->engine->pipeline.absorbs_always) && set_switch(s));
}

static bool set_headroom(const setting *s) {
    return !strcmp(s->value, "auto") ||
           (read_flag(s, &s->engine->pipeline.leaves_headroom_always) && set_switch(s));
}

static bool set_coarse_attention(const setting *s) {
    return !strcmp(s->value, "auto") ||
           (read_flag(s, &s->engine->pipeline.coarsens_always) && set_switch(s));
}

static bool set_shared_memory(const setting *s) {
    return read_flag(s, &s->engine->shared_memory);
}

/* Notes whether the value leaves the threshold to the cost model. */
static bool is_automatic(const setting *s) {
    return s->engine->automatic[s->option->threshold] = !strcmp(s->value, "auto");
}

static bool set_threshold(const setting *s) {
    int64_t tokens = TW_NEVER;
    if (is_automatic(s)) return true;
    return (!strcmp(s->value, "never") || is_count(s->value, &tokens) ||
            refuse(s, "a positive integer, auto or never")) &&
           tw_pipeline_set_threshold(&s->engine->pipeline, s->option->threshold, tokens, s->error);
}

static bool set_fusion(const setting *s) {
    return is_automatic(s) || set_switch(s);
}

static bool set_device(const setting *s) {
    return tw_find_device(s->value, &s->engine->device, s->error);
}

static bool set_moe(const setting *s) {
    bool moe;
    if (!read_flag(s, &moe)) return false;
    s->engine->pipeline.parallelism.experts = moe ? TW_EXPERTS_PRESENT : TW_EXPERTS_ABSENT;
    return true;
}

static bool set_dialect(const setting *s) {
    return tw_pipeline_set_dialect(&s->engine->pipeline, s->value, s->error);
}

/* In the order in which they are applied: rules are loaded before any is disabled. */
static const known_option OPTIONS[] = {
    {"threads", .apply = set_threads},
    {"compact_weights", .apply = set_compact_weights},
    {"dialect", .apply = set_dialect},
    {"rules", load_rules, .accumulates = true},
    {"disable", disable, .accumulates = true},
    {"compile_ranges", set_ranges, .accumulates = true},
    {"fuse", set_switch,
     .detail = "rms_norm rope swiglu merge_projections norm_quant add_norm qkv_rmsnorm_rope "
               "muls_add activations quantize_before_gather sequence_parallel allreduce_rms "
               "matmul_allreduce "
               "user hoist_slices layer_norm elementwise"},
    {"enable_rms_norm", set_switch, .detail = "rms_norm"},
    {"enable_add_rms_norm", set_switch, .detail = "add_norm"},
    {"fuse_qknorm_rope", set_switch, .detail = "qkv_rmsnorm_rope"},
    {"fuse_muls_add", set_switch, .detail = "muls_add"},
    {"fuse_norm_quant", set_switch, .detail = "norm_quant"},
    {"enable_rms_norm_quant", set_switch, .detail = "norm_quant"},
    {"absorb", set_absorb, .detail = "absorb"},
    {"headroom", set_headroom, .detail = "headroom"},
    {"coarse_attention", set_coarse_attention, .detail = "coarse_attention"},

    {"quantize", .apply = set_scheme},
    {"quantize_head", set_head, .is_for_scheme = true},
    {"quantize_skip", add_skipped, .accumulates = true, .is_for_scheme = true},
    {"head_name", add_head_name, .accumulates = true, .is_for_scheme = true},
    {"calibration", refuse_calibration, .is_for_scheme = true},
    {"bits", set_bits, "int4", .is_for_scheme = true},
    {"group_size", set_group_size, "schemes other than int8 and int4, which choose their own",
     .is_for_scheme = true},
    {"activation_scales", set_activation_scales, "w8a8, w4a8 and fp8", .is_for_scheme = true},
    {"asymmetric", set_asymmetric, "w8a8 and w4a8, with scales per token or per tensor",
     .is_for_scheme = true},

    {"tp", .apply = set_tp},
    {"timeout", .apply = set_timeout},
    {"shared_memory", .apply = set_shared_memory},
    {"enable_matmul_allreduce", set_fusion, "matmul_allreduce",
     .threshold = TW_THRESHOLD_MATMUL_ALLREDUCE},
    {"fuse_allreduce_rms", set_fusion, "allreduce_rms", .threshold = TW_THRESHOLD_ALLREDUCE_RMS},
    {"enable_sp", set_fusion, "sequence_parallel quantize_before_gather",
     .threshold = TW_THRESHOLD_SEQUENCE},
    {"matmul_allreduce_threshold", set_threshold, .threshold = TW_THRESHOLD_MATMUL_ALLREDUCE},
    {"allreduce_rms_threshold", set_threshold, .threshold = TW_THRESHOLD_ALLREDUCE_RMS},
    {"sp_threshold", set_threshold, .threshold = TW_THRESHOLD_SEQUENCE},
    {"device", .apply = set_device},
    {"moe", .apply = set_moe},
};

const char *tw_threshold_option(tw_threshold which) {
    const known_option *known = OPTIONS;
    while (known->apply != set_threshold || known->threshold != which)
        known++;
    return known->key;
}

static const known_option *find_option(const char *key) {
    for (const known_option *known = OPTIONS; known < OPTIONS + TW_COUNT_OF(OPTIONS); known++)
        if (key && !strcmp(known->key, key)) return known;
    return NULL;
}

const char *tw_fusion_names(void) {
    return find_option("fuse")->detail;
}

bool tw_option_needs_scheme(const char *key) {
    const known_option *known = find_option(key);
    return known && known->is_for_scheme;
}

static bool check_key(const tw_option *given, tw_error *error) {
    if (!given->key || !given->value)
        return tw_fail(error, TW_ERROR_OPTION, "an option has no key or no value");
    tw_nearest nearest = {.word = given->key};
    for (int i = 0; i < TW_COUNT_OF(OPTIONS); i++)
        tw_nearest_offer(&nearest, OPTIONS[i].key);
    return nearest.distance == 0 || tw_fail(error, TW_ERROR_OPTION, "unknown option '%s'%s",
                                            given->key, tw_suggest(given->key, nearest.best).text);
}

static bool is_given_again(const tw_option *options, int count) {
    for (int i = 1; i < count; i++)
        if (!strcmp(options[i].key, options->key)) return true;
    return false;
}

bool tw_apply_options(tw_engine *engine, const tw_option *options, int count, tw_error *error) {
    for (int i = 0; i < count; i++)
        if (!check_key(&options[i], error)) return false;
    engine->timeout = DEFAULT_TIMEOUT;
    engine->shared_memory = true;
    engine->switches.compacts_weights = true;
    engine->threads = tw_available_processors();
    if (engine->threads > MAX_THREADS) engine->threads = MAX_THREADS;
    if (!tw_pipeline_init(&engine->pipeline, error)) return false;

    for (const known_option *known = OPTIONS; known < OPTIONS + TW_COUNT_OF(OPTIONS); known++) {
        for (int i = 0; i < count; i++) {
            if (strcmp(options[i].key, known->key) != 0) continue;
            if (!known->accumulates && is_given_again(&options[i], count - i)) continue;
            if (!known->apply(&(setting){engine, known, options[i].value, error})) return false;
        }
    }
    engine->switches.fuses_chains =
        tw_pipeline_is_enabled(&engine->pipeline, TW_OPS[TW_OP_CHAIN].name);
    return tw_pipeline_finish(&engine->pipeline, error);
}
