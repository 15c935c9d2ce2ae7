#include "deploy/serving_engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "cost/device.h"

enum { VERSION = 1, MOST_BATCH = 4096 };

#define FIGURE(name, field, unit, domain)                                                          \
    {name, offsetof(tw_serving_engine, field), unit, TW_FIGURE_##domain}

static const tw_figure FIGURES[] = {
    FIGURE("max_batch", max_batch, 1, COUNT),
    FIGURE("chunk_tokens", chunk_tokens, 1, COUNT),
    FIGURE("idle_chunk_tokens", idle_chunk_tokens, 1, COUNT),
    FIGURE("memory_fraction", memory_fraction, 1, EFFICIENCY),
    FIGURE("head_bits", head_bits, 1, COUNT),
    FIGURE("steps_ahead", steps_ahead, 1, SWITCH),
    FIGURE("fuses_quantisers", fuses_quantisers, 1, SWITCH),
    FIGURE("hides_small_ops", hides_small_ops, 1, SWITCH),
    FIGURE("fp8_cache_needs_fp4", fp8_cache_needs_fp4, 1, SWITCH),
    FIGURE("narrows_f32", narrows_f32, 1, SWITCH),
    FIGURE("splits_heads_unevenly", splits_heads_unevenly, 1, SWITCH),
    FIGURE("batch_per_stage", batch_per_stage, 1, SWITCH),
    FIGURE("reserves_answers", reserves_answers, 1, SWITCH),
    FIGURE("kernel_us", kernel, 1e-6, POSITIVE),
    FIGURE("collective_us", collective, 1e-6, POSITIVE),
    FIGURE("matrix_speed", matrix_speed, 1, POSITIVE),
    FIGURE("memory_speed", memory_speed, 1, POSITIVE),
    FIGURE("expert_efficiency", expert_efficiency, 1, POSITIVE),
    FIGURE("half_width", half_width, 1, POSITIVE),
    FIGURE("link_speed", link_speed, 1, POSITIVE),
    FIGURE("expert_tile", expert_tile, 1, NOT_NEGATIVE),
    FIGURE("routing_skew", routing_skew, 1, NOT_NEGATIVE),
    FIGURE("step_us", step, 1e-6, NOT_NEGATIVE),
    FIGURE("sequence_us", sequence, 1e-6, NOT_NEGATIVE),
    FIGURE("eager_kernel_us", eager_kernel, 1e-6, NOT_NEGATIVE),
    FIGURE("request_ms", request, 1e-3, NOT_NEGATIVE),
    FIGURE("intake_ms", intake, 1e-3, NOT_NEGATIVE),
    FIGURE("lock_ms", lock, 1e-3, NOT_NEGATIVE),
    FIGURE("answer_spread", answer_spread, 1, SHARE),
    FIGURE("ttft_error", ttft_error, 1, POSITIVE),
    FIGURE("tpot_error", tpot_error, 1, POSITIVE),
    {0},
};

static const char *const FLAG_KEYS[TW_FLAG_COUNT] = {
    "tp_flag",       "dp_flag",        "ep_flag",         "pp_flag",
    "quantize_flag", "fp8_cache_flag", "int8_cache_flag", "batch_flag"};

static const tw_serving_engine BLANK = {.max_batch = 256,
                                        .chunk_tokens = 8192,
                                        .memory_fraction = 0.9,
                                        .answer_spread = 0.05,
                                        .matrix_speed = 1,
                                        .memory_speed = 1,
                                        .link_speed = 1};

static const tw_embedded_file *find_builtin(const char *name) {
    for (const tw_embedded_file *file = TW_BUILTIN_ENGINES; file->name; file++)
        if (!strcmp(tw_stem_of(file->name).text, name)) return file;
    return NULL;
}

static tw_phrase builtin_names(void) {
    tw_phrase names;
    tw_text text = tw_text_over(names.text, sizeof names.text);
    for (const tw_embedded_file *file = TW_BUILTIN_ENGINES; file->name; file++)
        tw_text_printf(&text, "%s, ", tw_stem_of(file->name).text);
    return names;
}

typedef struct reader {
    tw_embedded_file file;
    tw_serving_engine *engine;
    tw_error *error;
    tw_arena arena;
} reader;

static bool read_file(tw_embedded_file file, tw_serving_engine *engine, tw_error *error);

static void read_model(const reader *r, tw_lexer *lexer, tw_token at, bool is_first) {
    const char *name = tw_read_quoted(lexer, "a name", TW_LONGEST_FLAG - 1);
    const tw_embedded_file *model = find_builtin(name);
    if (!is_first)
        tw_syntax_error(lexer, at, "like must come first");
    else if (!model)
        tw_syntax_error(lexer, at, "like takes a built-in engine: %snot '%s'", builtin_names().text,
                        name);
    else
        read_file(*model, r->engine, r->error);
}

static bool read_keys(void *context) {
    reader *r = context;
    tw_table given = {0};
    tw_lexer lexer = tw_lexer_open((const char *)r->file.text, r->file.length, r->file.name,
                                   &r->arena, r->error);
    tw_lexer_version(&lexer, "engine", VERSION);
    if (lexer.token.kind == TW_TOKEN_END)
        tw_syntax_error(&lexer, lexer.token, "an engine needs at least one key, such as like");
    for (bool is_first = true; lexer.token.kind != TW_TOKEN_END; is_first = false) {
        const tw_token at = lexer.token;
        tw_nearest nearest = {.word = tw_read_key(&lexer, &given, "KEY = VALUE")};
        int flag = 0;
        for (; flag < TW_FLAG_COUNT && strcmp(nearest.word, FLAG_KEYS[flag]) != 0; flag++)
            tw_nearest_offer(&nearest, FLAG_KEYS[flag]);
        tw_nearest_offer(&nearest, "like");
        if (flag < TW_FLAG_COUNT)
            snprintf(r->engine->flags[flag], TW_LONGEST_FLAG, "%s",
                     tw_read_quoted(&lexer, "a flag", TW_LONGEST_FLAG - 1));
        else if (nearest.distance == 0)
            read_model(r, &lexer, at, is_first);
        else
            tw_read_figure(&lexer, at, &nearest, FIGURES, r->engine);
        if (r->engine->max_batch > MOST_BATCH)
            tw_syntax_error(&lexer, at, "max_batch can be up to %d", MOST_BATCH);
    }
    return tw_lexer_ok(&lexer);
}

static bool read_file(tw_embedded_file file, tw_serving_engine *engine, tw_error *error) {
    reader r = {file, engine, .error = error};
    const bool is_read = tw_arena_try(&r.arena, read_keys, &r, error);
    tw_arena_free(&r.arena);
    return is_read;
}

static bool find_engine(const char *name, tw_serving_engine *engine, tw_error *error) {
    const tw_embedded_file *builtin = find_builtin(name);
    if (builtin) return read_file(*builtin, engine, error);
    if (!strpbrk(name, "./") && access(name, F_OK) != 0)
        return tw_fail(error, TW_ERROR_OPTION, "unknown engine '%.100s': choose one of %sor a file",
                       name, builtin_names().text);
    size_t length;
    char *text = tw_read_file(name, &length, error);
    const bool is_read =
        text && read_file((tw_embedded_file){name, (unsigned char *)text, length}, engine, error);
    free(text);
    return is_read;
}

const char *tw_usual_serving_engine(const tw_device *device) {
    return *device->engine ? device->engine : !strcmp(device->name, "host") ? "tensorweld" : "vllm";
}

tw_serving_engine *tw_serving_engine_load(const char *name, tw_error *error) {
    tw_error_clear(error);
    tw_serving_engine found = BLANK;
    if (!find_engine(name, &found, error)) return NULL;
    found.name = tw_stem_of(name);
    found.splits_experts_partly = strstr(found.flags[TW_FLAG_EP], "{ep}") != NULL;
    found.replicates_partly = strstr(found.flags[TW_FLAG_DP], "{dp}") != NULL;
    if (found.idle_chunk_tokens == 0) found.idle_chunk_tokens = found.chunk_tokens;
    tw_serving_engine *engine = malloc(sizeof *engine);
    if (!engine) return tw_no_memory(error);
    *engine = found;
    return engine;
}

void tw_serving_engine_free(tw_serving_engine *engine) {
    free(engine);
}
