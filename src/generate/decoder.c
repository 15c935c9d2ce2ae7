#include <inttypes.h>
#include <stdlib.h>

#include "generate/sampling.h"
#include "import/model.h"
#include "ir/concrete.h"
#include "runtime/system.h"

/* Room grows by a quarter, in whole blocks: few copies, and little of it unused. A long prompt is
 * taken in pieces, which bounds the workspace. */
enum { BLOCK = 256, LONGEST_PIECE = 512 };

enum { IDS, MASK, PAST, POSITIONS, ROLES };
enum { BATCH, TOKENS, CAPACITY, SYMBOLS };
static const char *const ROLE_NAMES[ROLES] = {"input_ids", "attention_mask", "past_length",
                                              "position_ids"};
static const char *const SYMBOL_NAMES[SYMBOLS] = {"batch", "tokens", "capacity"};

struct tw_decoder {
    const tw_model *model;
    tw_program *program;
    const tw_host *host;
    int roles[ROLES], symbols[SYMBOLS]; /* their numbers in the graph */
    tw_tensor *inputs;
    tw_pages *caches; /* by input */
    int64_t vocabulary, batch, length, capacity;
    int64_t *history; /* [batch, capacity] */
    bool *mask;       /* the same */
    float *logits;    /* [batch, vocabulary] */
    bool has_logits;
    tw_sampler *sampler;
};

static bool is_cache(const tw_decoder *d, int input) {
    return !d->model->inputs.items[input].is_held &&
           tw_input_store(d->model->graph->inputs.items[input]);
}

static bool evaluate(const tw_decoder *d, const tw_value *value, int64_t tokens, int64_t capacity,
                     tw_tensor *tensor, tw_error *error) {
    int64_t symbols[SYMBOLS];
    symbols[d->symbols[BATCH]] = d->batch;
    symbols[d->symbols[TOKENS]] = tokens;
    symbols[d->symbols[CAPACITY]] = capacity;
    return tw_type_evaluate(&value->type, symbols, tensor, error);
}

/* Setting up */

static bool has_type(const tw_decoder *d, const tw_value *value, tw_dtype dtype, int rank,
                     const int *symbols) {
    for (int axis = 0; axis < rank && axis < value->type.rank; axis++) {
        tw_size size = value->type.dims[axis];
        if (symbols[axis] < 0 ? !tw_size_is_constant(size)
                              : tw_size_symbol(size) != d->symbols[symbols[axis]])
            return false;
    }
    return value->type.dtype == dtype && value->type.rank == rank;
}

static bool takes_input(tw_decoder *d, int input) {
    const tw_value *value = d->model->graph->inputs.items[input];
    if (d->model->inputs.items[input].is_held) return !tw_input_store(value);
    if (is_cache(d, input))
        return has_type(d, value, value->type.dtype, 4, (int[]){BATCH, -1, CAPACITY, -1});
    for (int role = 0; role < ROLES; role++) {
        if (strcmp(d->model->inputs.items[input].name, ROLE_NAMES[role]) != 0) continue;
        d->roles[role] = input;
        return has_type(d, value, role == MASK ? TW_BOOL : TW_I64, role == PAST ? 0 : 2,
                        (int[]){BATCH, role == MASK ? CAPACITY : TOKENS});
    }
    return false;
}

static bool has_decoder_form(tw_decoder *d) {
    const tw_graph *graph = d->model->graph;
    int found = 0;
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        for (int symbol = 0; symbol < SYMBOLS; symbol++)
            if (!strcmp(graph->sizes.symbols.items[i].name, SYMBOL_NAMES[symbol]))
                d->symbols[symbol] = i, found++;
    if (found != SYMBOLS || graph->sizes.symbols.count != SYMBOLS ||
        graph->last->operand_count != 1)
        return false;
    memset(d->roles, -1, sizeof d->roles);
    for (int i = 0; i < graph->inputs.count; i++)
        if (!takes_input(d, i)) return false;
    for (int role = 0; role < ROLES; role++)
        if (d->roles[role] < 0) return false;
    const tw_type *logits = &tw_operand(graph->last, 0)->type;
    d->vocabulary = logits->dims[2].constant;
    return logits->rank == 3 && tw_size_symbol(logits->dims[0]) == d->symbols[BATCH] &&
           (tw_size_is(logits->dims[1], 1) ||
            tw_size_symbol(logits->dims[1]) == d->symbols[TOKENS]) &&
           tw_size_is_constant(logits->dims[2]) && d->vocabulary > 0 && d->vocabulary <= INT32_MAX;
}

static bool take_weights(tw_decoder *d, tw_error *error) {
    const tw_model *model = d->model;
    d->inputs = calloc((size_t)model->inputs.count, sizeof *d->inputs);
    d->caches = calloc((size_t)model->inputs.count, sizeof *d->caches);
    d->sampler = tw_sampler_create(d->vocabulary, 0, error);
    if (!d->inputs || !d->caches || !d->sampler) return tw_fail_memory(error);
    for (int i = 0; i < model->inputs.count; i++) {
        const tw_model_input *input = &model->inputs.items[i];
        d->inputs[i] = input->tensor;
        if (input->is_held && !input->tensor.data && tw_tensor_elements(&input->tensor) > 0)
            return tw_fail(error, TW_ERROR_INPUT, "%s was exported without weights, such as '%s'",
                           model->path, input->name);
    }
    return true;
}

tw_decoder *tw_decoder_create(tw_engine *engine, const tw_model *model, tw_error *error) {
    tw_error_clear(error);
    tw_decoder *d = calloc(1, sizeof *d);
    if (!d) return tw_no_memory(error);
    d->model = model;
    if (!model->decoder.is_decoder || !has_decoder_form(d))
        tw_error_set(error, TW_ERROR_INPUT, "%s is not a decoder as 'tensorweld export' writes one",
                     model->path);
    else if (take_weights(d, error))
        d->program = tw_compile(engine, model->graph, error);
    if (d->program && tw_decoder_reset(d, 1, error)) return d;
    tw_decoder_free(d);
    return NULL;
}

static void free_cache(tw_decoder *d) {
    for (int i = 0; d->caches && i < d->model->inputs.count; i++)
        tw_pages_free(&d->caches[i]);
    free(d->history);
    free(d->mask);
    d->history = NULL;
    d->mask = NULL;
    d->length = d->capacity = 0;
}

void tw_decoder_free(tw_decoder *decoder) {
    if (!decoder) return;
    free_cache(decoder);
    tw_program_free(decoder->program);
    free(decoder->inputs);
    free(decoder->caches);
    free(decoder->logits);
    tw_sampler_free(decoder->sampler);
    free(decoder);
}

bool tw_decoder_reset(tw_decoder *decoder, int64_t batch, tw_error *error) {
    tw_error_clear(error);
    if (batch < 1 || batch > INT32_MAX)
        return tw_fail(error, TW_ERROR_INPUT, "a batch cannot have %" PRId64 " sequences", batch);
    float *logits = calloc((size_t)batch, (size_t)decoder->vocabulary * sizeof *logits);
    if (!logits) return tw_fail_memory(error);
    free_cache(decoder);
    free(decoder->logits);
    decoder->logits = logits;
    decoder->has_logits = false;
    decoder->batch = batch;
    return true;
}

void tw_decoder_set_host(tw_decoder *decoder, const tw_host *host) {
    decoder->host = host;
}

/* The cache */

static void copy_rows(void *to, int64_t to_step, const void *from, int64_t from_step, int64_t rows,
                      int64_t length, size_t size) {
    for (int64_t row = 0; length > 0 && row < rows; row++)
        memcpy((char *)to + (size_t)(row * to_step) * size,
               (const char *)from + (size_t)(row * from_step) * size, (size_t)length * size);
}

/* One buffer at a time, so that the old cache and the new are never both whole. Those that have
 * grown before a failure are simply larger than they need be. */
static bool grow_buffer(tw_decoder *d, int input, int64_t capacity, tw_error *error) {
    tw_tensor larger, *held = &d->inputs[input];
    if (!evaluate(d, d->model->graph->inputs.items[input], 1, capacity, &larger, error))
        return false;
    size_t token_bytes = (size_t)larger.shape[3] * tw_dtype_size(larger.dtype);
    tw_pages pages =
        tw_pages_allocate((size_t)tw_tensor_elements(&larger) * tw_dtype_size(larger.dtype));
    if (!pages.data)
        return tw_fail(error, TW_ERROR_MEMORY, "out of memory for a cache of %" PRId64 " tokens",
                       capacity);
    if (d->length > 0 && token_bytes > 0)
        copy_rows(pages.data, capacity, held->data, held->strides[1] / held->shape[3],
                  d->batch * larger.shape[1], d->length, token_bytes);
    tw_pages_free(&d->caches[input]);
    d->caches[input] = pages;
    *held = larger;
    held->data = pages.data;
    return true;
}

static bool reserve(tw_decoder *d, int64_t length, tw_error *error) {
    if (length < d->capacity) return true;
    int64_t capacity = (length + length / 4) / BLOCK * BLOCK + BLOCK;
    int64_t *history = calloc((size_t)d->batch, (size_t)capacity * sizeof *history);
    bool *mask = calloc((size_t)d->batch, (size_t)capacity), grown = history && mask;
    for (int i = 0; grown && i < d->model->inputs.count; i++)
        grown = !is_cache(d, i) || grow_buffer(d, i, capacity, error);
    if (grown) {
        copy_rows(history, capacity, d->history, d->capacity, d->batch, d->length, sizeof *history);
        copy_rows(mask, capacity, d->mask, d->capacity, d->batch, d->length, sizeof *mask);
    }
    free(grown ? d->history : history);
    free(grown ? d->mask : mask);
    if (!grown) return tw_fail_memory(error); /* unless another cause came first */
    d->history = history;
    d->mask = mask;
    d->capacity = capacity;
    return true;
}

/* Steps */

/* A missing token has id and position 0, and the mask hides it. */
static void fill_piece(tw_decoder *d, int64_t count, int64_t *ids, int64_t *positions) {
    for (int64_t row = 0; row < d->batch; row++) {
        const int64_t *tokens = d->history + row * d->capacity;
        const bool *mask = d->mask + row * d->capacity;
        int64_t position = 0;
        for (int64_t i = 0; i < d->length; i++)
            position += mask[i];
        for (int64_t i = d->length; i < d->length + count; i++) {
            *ids++ = mask[i] ? tokens[i] : 0;
            *positions++ = mask[i] ? position++ : 0;
        }
    }
}

static void keep_logits(tw_decoder *d, const tw_tensor *output) {
    for (int64_t row = 0; row < d->batch; row++) {
        size_t size = tw_dtype_size(output->dtype);
        const char *last = (char *)output->data +
                           (size_t)(((row + 1) * output->shape[1] - 1) * d->vocabulary) * size;
        float *logits = d->logits + row * d->vocabulary;
        if (output->dtype == TW_BF16) {
            for (int64_t i = 0; i < d->vocabulary; i++)
                logits[i] = tw_bf16_to_float(((const uint16_t *)last)[i]);
        } else {
            for (int64_t i = 0; i < d->vocabulary; i++)
                logits[i] = (float)tw_load_double(last + (size_t)i * size, output->dtype);
        }
    }
}

/* Runs the next `count` tokens of the history. */
static bool run_piece(tw_decoder *d, int64_t count, bool is_last, tw_error *error) {
    const tw_graph *graph = d->model->graph;
    tw_tensor output;
    if (!evaluate(d, tw_operand(graph->last, 0), count, d->capacity, &output, error)) return false;
    int64_t *ids = calloc(2 * (size_t)d->batch, (size_t)count * sizeof *ids), past = d->length;
    output.data = malloc((size_t)tw_tensor_elements(&output) * tw_dtype_size(output.dtype));
    bool ran = (ids && output.data) || tw_fail_memory(error);
    if (ran) {
        int64_t *positions = ids + d->batch * count, shape[] = {d->batch, count};
        fill_piece(d, count, ids, positions);
        d->inputs[d->roles[IDS]] = tw_tensor_dense(ids, TW_I64, 2, shape);
        d->inputs[d->roles[POSITIONS]] = tw_tensor_dense(positions, TW_I64, 2, shape);
        d->inputs[d->roles[PAST]] = tw_tensor_dense(&past, TW_I64, 0, NULL);
        shape[1] = d->capacity;
        d->inputs[d->roles[MASK]] = tw_tensor_dense(d->mask, TW_BOOL, 2, shape);
        for (int i = 0; i < graph->inputs.count; i++)
            if (d->caches[i].data) d->inputs[i].shape[2] = d->capacity;
        ran =
            tw_program_run(d->program, d->inputs, graph->inputs.count, &output, 1, d->host, error);
    }
    if (ran && is_last) keep_logits(d, &output);
    free(ids);
    free(output.data);
    return ran;
}

static bool check_tokens(const tw_decoder *d, const int64_t *tokens, int64_t count,
                         tw_error *error) {
    if (count < 1 || count > INT32_MAX)
        return tw_fail(error, TW_ERROR_INPUT, "a step cannot take %" PRId64 " tokens", count);
    for (int64_t i = 0; i < d->batch * count; i++)
        if (tokens[i] < TW_NO_TOKEN || tokens[i] >= d->vocabulary)
            return tw_fail(error, TW_ERROR_INDEX,
                           "the token %" PRId64 " is not among the vocabulary's %" PRId64,
                           tokens[i], d->vocabulary);
    return true;
}

bool tw_decoder_step(tw_decoder *decoder, const int64_t *tokens, int64_t count, tw_error *error) {
    tw_decoder *d = decoder;
    const int64_t start = d->length;
    tw_error_clear(error);
    if (!check_tokens(d, tokens, count, error) || !reserve(d, start + count, error)) return false;
    copy_rows(d->history + start, d->capacity, tokens, count, d->batch, count, sizeof *tokens);
    /* Each piece sees how long the whole step is, since some RoPEs depend on that. */
    for (int64_t row = 0; row < d->batch; row++)
        for (int64_t i = 0; i < count; i++)
            d->mask[row * d->capacity + start + i] = tokens[row * count + i] != TW_NO_TOKEN;
    for (int64_t left = count, piece; left > 0; left -= piece, d->length += piece) {
        piece = left < LONGEST_PIECE ? left : LONGEST_PIECE;
        if (run_piece(d, piece, piece == left, error)) continue;
        for (int64_t row = 0; row < d->batch; row++)
            memset(d->mask + row * d->capacity + start, 0, (size_t)count);
        d->length = start;
        const int64_t most = d->model->decoder.max_length;
        if (error->status == TW_ERROR_INDEX && most > 0 && start + count > most)
            tw_error_prefix(error,
                            "the model has positions for %" PRId64 " tokens, not for %" PRId64 ": ",
                            most, start + count);
        return false;
    }
    return d->has_logits = true;
}

const float *tw_decoder_logits(const tw_decoder *decoder, int64_t sequence) {
    bool exists = decoder->has_logits && sequence >= 0 && sequence < decoder->batch;
    return exists ? decoder->logits + sequence * decoder->vocabulary : NULL;
}

int64_t tw_decoder_sample(tw_decoder *decoder, int64_t sequence, tw_sampling *sampling,
                          tw_error *error) {
    tw_error_clear(error);
    const float *logits = tw_decoder_logits(decoder, sequence);
    if (!logits) {
        tw_error_set(error, TW_ERROR_INPUT, "no step has given logits for sequence %" PRId64,
                     sequence);
        return TW_NO_TOKEN;
    }
    if (!tw_sampler_adopt(decoder->sampler, sampling ? sampling : &(tw_sampling){0}, error))
        return TW_NO_TOKEN;
    const int64_t *tokens = decoder->history + sequence * decoder->capacity;
    int64_t token = tw_sampler_choose(decoder->sampler, logits, tokens, decoder->length, 0, error);
    if (sampling) sampling->seed = decoder->sampler->seed;
    return token;
}

/* Questions */

bool tw_decoder_is_stop(const tw_decoder *decoder, int64_t token) {
    for (int i = 0; i < decoder->model->decoder.stop_tokens.count; i++)
        if (decoder->model->decoder.stop_tokens.items[i] == token) return true;
    return false;
}

tw_decoder_info tw_decoder_describe(const tw_decoder *decoder) {
    tw_decoder_info info = {decoder->vocabulary, decoder->model->decoder.max_length, decoder->batch,
                            decoder->length, 0};
    for (int i = 0; i < decoder->model->inputs.count; i++)
        info.cache_bytes += decoder->caches[i].bytes;
    return info;
}

tw_program *tw_decoder_program(const tw_decoder *decoder) {
    return decoder->program;
}
