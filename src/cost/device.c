#include "cost/device.h"

#include <math.h>
#include <stdio.h>

#include "base/file.h"
#include "cost/figures.h"

/* Keys */

#define DEVICE_KEY(name, field, unit, domain)                                                      \
    {name, offsetof(tw_device, field), unit, TW_FIGURE_##domain}
#define RATE_KEY(name, id)                                                                         \
    DEVICE_KEY(name "_top_s", matrix_rates[TW_PRECISION_##id], 1e12, NOT_NEGATIVE)
#define LINK_KEY(name, field, unit, domain)                                                        \
    {name, offsetof(tw_link, field), unit, TW_FIGURE_##domain}

static const tw_figure DEVICE_KEYS[] = {
    DEVICE_KEY("memory_gb", memory, 1e9, POSITIVE),
    DEVICE_KEY("memory_gb_s", bandwidth, 1e9, POSITIVE),
    RATE_KEY("f32", F32),
    RATE_KEY("f16", F16),
    RATE_KEY("bf16", BF16),
    RATE_KEY("int8", INT8),
    RATE_KEY("fp8", FP8),
    RATE_KEY("fp4", FP4),
    DEVICE_KEY("vector_top_s", vector_rate, 1e12, POSITIVE),
    DEVICE_KEY("widening_top_s", widening_rate, 1e12, NOT_NEGATIVE),
    DEVICE_KEY("matrix_efficiency", matrix_efficiency, 1, EFFICIENCY),
    DEVICE_KEY("memory_efficiency", memory_efficiency, 1, EFFICIENCY),
    DEVICE_KEY("attention_efficiency", attention_efficiency, 1, POSITIVE),
    DEVICE_KEY("expert_efficiency", expert_efficiency, 1, POSITIVE),
    DEVICE_KEY("cache_efficiency", cache_efficiency, 1, POSITIVE),
    DEVICE_KEY("rotated_speed", rotated_speed, 1, POSITIVE),
    DEVICE_KEY("unhidden_share", unhidden_share, 1, SHARE),
    DEVICE_KEY("bf16_weight_share", bf16_weight_share, 1, POSITIVE),
    DEVICE_KEY("half_rows", half_rows, 1, NOT_NEGATIVE),
    DEVICE_KEY("half_width", half_width, 1, NOT_NEGATIVE),
    DEVICE_KEY("launch_us", launch, 1e-6, POSITIVE),
    DEVICE_KEY("matrix_extra_us", matrix_extra, 1e-6, NOT_NEGATIVE),
    DEVICE_KEY("overlap", overlap, 1, SHARE),
    DEVICE_KEY("fuses_experts", fuses_experts, 1, SWITCH),
    {0},
};

static const tw_figure LINK_KEYS[] = {
    LINK_KEY("devices", devices, 1, GROUP_SIZE),
    LINK_KEY("gb_s", bandwidth, 1e9, POSITIVE),
    LINK_KEY("efficiency", efficiency, 1, EFFICIENCY),
    LINK_KEY("latency_us", latency, 1e-6, NOT_NEGATIVE),
    LINK_KEY("startup_us", startup, 1e-6, NOT_NEGATIVE),
    LINK_KEY("rail_mb", rail_bytes, 1e6, NOT_NEGATIVE),
    LINK_KEY("large_mb", large_bytes, 1e6, NOT_NEGATIVE),
    LINK_KEY("large_gb_s", large_bandwidth, 1e9, NOT_NEGATIVE),
    {0},
};

static const tw_link BLANK_LINK = {.efficiency = 0.7, .startup = 20e-6};
static const char *const LINK_KINDS[] = {"switch", "mesh", "shared"};

const char *tw_precision_name(tw_precision precision) {
    static const char *const NAMES[] = {"f32", "f16", "bf16", "int8", "fp8", "fp4"};
    return NAMES[precision];
}

tw_device tw_blank_device(const char *name) {
    tw_device device = {.matrix_efficiency = 0.7,
                        .memory_efficiency = 0.7,
                        .attention_efficiency = 0.7,
                        .expert_efficiency = 1,
                        .cache_efficiency = 1,
                        .rotated_speed = 1,
                        .bf16_weight_share = 1,
                        .half_rows = 16,
                        .half_width = 64,
                        .launch = 5e-6,
                        .overlap = 0.3};
    snprintf(device.name, sizeof device.name, "%s", name);
    return device;
}

/* Reading */

typedef struct reader {
    const char *text, *file_name;
    size_t length;
    tw_error *error;
    tw_device *device;
    tw_arena arena;
    tw_lexer lexer;
    int own_links; /* those of the text, which replace any that `like` brought */
} reader;

static tw_link_kind read_kind(reader *r) {
    for (int kind = 0; kind < TW_COUNT_OF(LINK_KINDS); kind++)
        if (tw_accept(&r->lexer, LINK_KINDS[kind])) return (tw_link_kind)kind;
    tw_unexpected(&r->lexer, "switch, mesh or shared");
    return TW_LINK_SWITCH;
}

/* NULL if the link may follow those `before` it; otherwise why not. */
static const char *flaw_of_link(const tw_link *link, const tw_link *before, int count) {
    const tw_link *inner = count ? &before[count - 1] : NULL;
    if (count == TW_MAX_LINKS) return "a device has at most 4 links";
    if (link->bandwidth == 0) return "this link needs gb_s";
    if (link->kind == TW_LINK_MESH && link->devices == 0) return "a mesh needs devices";
    if (!inner) return NULL;
    if (link->kind == TW_LINK_SHARED) return "only the first link can be shared";
    if (inner->devices == 0) return "the link before this one needs devices";
    if (link->devices == inner->devices || fmod(link->devices, inner->devices) != 0)
        return "links go from the innermost out, so devices must be a multiple of the last one's";
    return NULL;
}

static void read_link(reader *r) {
    tw_lexer *lexer = &r->lexer;
    const tw_token start = tw_take(lexer);
    tw_link link = BLANK_LINK;
    tw_table given = {0};
    tw_expect(lexer, "{");
    while (tw_lexer_ok(lexer) && !tw_accept(lexer, "}")) {
        const tw_token at = lexer->token;
        tw_nearest nearest = {.word = tw_read_key(lexer, &given, "KEY = VALUE, or '}'")};
        tw_nearest_offer(&nearest, "kind");
        if (nearest.distance == 0)
            link.kind = read_kind(r);
        else
            tw_read_figure(lexer, at, &nearest, LINK_KEYS, &link);
    }
    const char *flaw = flaw_of_link(&link, r->device->links, r->own_links);
    if (flaw)
        tw_syntax_error(lexer, start, "%s", flaw);
    else
        r->device->links[r->own_links++] = link;
    r->device->link_count = r->own_links;
}

static const char *read_name(reader *r) {
    return tw_read_quoted(&r->lexer, "a name", TW_MAX_DEVICE_NAME - 1);
}

static void read_model(reader *r, tw_token at, bool has_figures) {
    tw_device model;
    const char *name = read_name(r);
    if (has_figures) tw_syntax_error(&r->lexer, at, "like must come before the figures");
    if (tw_lexer_ok(&r->lexer) && tw_builtin_device(name, &model, r->error)) {
        memcpy(model.name, r->device->name, sizeof model.name);
        *r->device = model;
        return;
    }
    char known[400];
    tw_text text = tw_text_over(known, sizeof known);
    tw_list_builtin_devices(&text);
    tw_syntax_error(&r->lexer, at, "like takes a built-in device: %snot '%s'", known, name);
}

/* A device that gives no vector rate is taken to have a sixteenth of its matrix rate. */
static void complete(reader *r) {
    tw_device *device = r->device;
    const double *rates = device->matrix_rates;
    const double floats =
        fmax(rates[TW_PRECISION_F32], fmax(rates[TW_PRECISION_F16], rates[TW_PRECISION_BF16]));
    const char *missing = device->memory == 0      ? "memory_gb"
                          : device->bandwidth == 0 ? "memory_gb_s"
                          : floats == 0            ? "bf16_top_s, f16_top_s or f32_top_s"
                                                   : NULL;
    if (missing)
        tw_syntax_error(&r->lexer, (tw_token){.start = r->lexer.consumed}, "the device needs %s",
                        missing);
    if (device->vector_rate == 0) device->vector_rate = fmax(floats / 16, TW_LEAST_FIGURE * 1e12);
}

static bool read_device(void *context) {
    reader *r = context;
    tw_lexer *lexer = &r->lexer;
    tw_table given = {0};
    bool has_figures = false;
    *lexer = tw_lexer_open(r->text, r->length, r->file_name, &r->arena, r->error);
    tw_lexer_version(lexer, "device", TW_DEVICE_VERSION);
    while (lexer->token.kind != TW_TOKEN_END) {
        const tw_token at = lexer->token;
        if (tw_token_is(at, "link")) {
            read_link(r);
            has_figures = true;
            continue;
        }
        tw_nearest nearest = {.word = tw_read_key(lexer, &given, "KEY = VALUE, or a link")};
        tw_nearest_offer(&nearest, "name");
        tw_nearest_offer(&nearest, "like");
        tw_nearest_offer(&nearest, "engine");
        if (!strcmp(nearest.word, "name")) {
            snprintf(r->device->name, sizeof r->device->name, "%s", read_name(r));
        } else if (!strcmp(nearest.word, "like")) {
            read_model(r, at, has_figures);
        } else if (!strcmp(nearest.word, "engine")) {
            snprintf(r->device->engine, sizeof r->device->engine, "%s", read_name(r));
            has_figures = true;
        } else {
            tw_read_figure(lexer, at, &nearest, DEVICE_KEYS, r->device);
            has_figures = true;
        }
    }
    complete(r);
    return tw_lexer_ok(lexer);
}

bool tw_device_read(const char *text, size_t length, const char *file_name, tw_device *device,
                    tw_error *error) {
    reader r = {text, file_name, length, error, device, .own_links = 0};
    *device = tw_blank_device(*tw_stem_of(file_name).text ? tw_stem_of(file_name).text : "unnamed");
    const bool is_read = tw_arena_try(&r.arena, read_device, &r, error);
    tw_arena_free(&r.arena);
    return is_read;
}

bool tw_builtin_device(const char *name, tw_device *device, tw_error *error) {
    for (const tw_embedded_file *file = TW_BUILTIN_DEVICES; file->name; file++)
        if (!strcmp(tw_stem_of(file->name).text, name))
            return tw_device_read((const char *)file->text, file->length, file->name, device,
                                  error);
    return false;
}

void tw_list_builtin_devices(tw_text *text) {
    for (const tw_embedded_file *file = TW_BUILTIN_DEVICES; file->name; file++)
        tw_text_printf(text, "%s, ", tw_stem_of(file->name).text);
}

/* Writing */

/* A zero is left out where it is the default. */
static void write_figures(tw_text *text, const tw_figure *keys, const void *owner,
                          const void *blank, const char *ending) {
    for (const tw_figure *each = keys; each->name; each++) {
        const double value = *tw_figure_in(owner, each);
        if (value == 0 && *tw_figure_in(blank, each) == 0) continue;
        tw_text_printf(text, "%s = ", each->name);
        tw_text_add_rounded(text, value / each->unit, 10);
        tw_text_add(text, ending);
    }
}

static void write_all_figures(tw_text *text, const tw_device *device) {
    const tw_device blank = tw_blank_device("");
    write_figures(text, DEVICE_KEYS, device, &blank, "\n");
    for (int i = 0; i < device->link_count; i++) {
        tw_text_printf(text, "%slink { kind = %s  ", i ? "" : "\n",
                       LINK_KINDS[device->links[i].kind]);
        write_figures(text, LINK_KEYS, &device->links[i], &BLANK_LINK, "  ");
        tw_text_add(text, "}\n");
    }
}

void tw_device_write(tw_text *text, const tw_device *device) {
    tw_text_printf(text, "tensorweld device %d\n\nname = ", TW_DEVICE_VERSION);
    tw_text_add_quoted(text, device->name);
    if (*device->engine) {
        tw_text_add(text, "\nengine = ");
        tw_text_add_quoted(text, device->engine);
    }
    tw_text_add(text, "\n");
    write_all_figures(text, device);
}

uint64_t tw_device_fingerprint(const tw_device *device) {
    char figures[2048];
    tw_text text = tw_text_over(figures, sizeof figures);
    write_all_figures(&text, device);
    return tw_hash_bytes(figures, text.length);
}
