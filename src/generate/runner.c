/* The model's step: from sequences and their KV cache to runs of an exported graph, and logits. */
#include "generate/runner.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/paging.h"
#include "engine/program.h"
#include "generate/kv_cache.h"

enum { CHUNK_TOKENS = 512 };                                /* bounds the workspace */
enum { CONSTANT = -1, MOST_SYMBOLS = TW_STEP_SYMBOLS + 1 }; /* a source may have a length */

const char *const TW_STEP_ROLE_NAMES[TW_STEP_ROLES] = {"input_ids", "attention_mask", "past_length",
                                                       "position_ids"};
static const char *const SYMBOL_NAMES[TW_STEP_SYMBOLS] = {"batch", "tokens", "capacity"};

/* The graph's form */

static bool has_shape(const tw_runner *r, const tw_type *type, int rank, const int *symbols) {
    for (int axis = 0; axis < rank && axis < type->rank; axis++)
        if (symbols[axis] == CONSTANT
                ? !tw_size_is_constant(type->dims[axis])
                : tw_size_symbol(type->dims[axis]) != r->symbols[symbols[axis]])
            return false;
    return type->rank == rank;
}

tw_written tw_written_kind(const tw_runner *runner, int input) {
    const tw_value *value = runner->model->graph->inputs.items[input];
    if (runner->model->inputs.items[input].is_held || !tw_input_store(value)) return TW_NOT_WRITTEN;
    return value->type.rank == 4 && !tw_size_is_constant(value->type.dims[2]) ? TW_WRITTEN_KV
                                                                              : TW_WRITTEN_STATE;
}

bool tw_has_states(const tw_runner *runner) {
    for (int i = 0; i < runner->model->inputs.count; i++)
        if (tw_written_kind(runner, i) == TW_WRITTEN_STATE) return true;
    return false;
}

size_t tw_page_bytes(const tw_type *written) {
    size_t bytes = tw_dtype_size(written->dtype);
    for (int axis = 1; axis < written->rank; axis++) {
        const tw_size size = written->dims[axis];
        bytes *= (size_t)(tw_size_is_constant(size) ? size.constant : TW_PAGE_TOKENS);
    }
    return bytes;
}

static bool takes_input(tw_runner *r, int input) {
    const tw_value *value = r->model->graph->inputs.items[input];
    if (r->model->inputs.items[input].is_held) return !tw_input_store(value);
    const tw_written written = tw_written_kind(r, input);
    if (written)
        return has_shape(r, &value->type, value->type.rank == 3 ? 3 : 4,
                         (int[]){TW_STEP_BATCH, CONSTANT,
                                 written == TW_WRITTEN_KV ? TW_STEP_CAPACITY : CONSTANT, CONSTANT});
    if (!strcmp(r->model->inputs.items[input].name, "source")) {
        r->source = input;
        return value->type.rank > 1 &&
               tw_size_symbol(value->type.dims[0]) == r->symbols[TW_STEP_BATCH];
    }
    for (int role = 0; role < TW_STEP_ROLES; role++) {
        if (strcmp(r->model->inputs.items[input].name, TW_STEP_ROLE_NAMES[role]) != 0) continue;
        r->roles[role] = input;
        return value->type.dtype == (role == TW_STEP_MASK ? TW_BOOL : TW_I64) &&
               has_shape(r, &value->type, role == TW_STEP_PAST ? 0 : 2,
                         (int[]){TW_STEP_BATCH,
                                 role == TW_STEP_MASK ? TW_STEP_CAPACITY : TW_STEP_TOKENS});
    }
    return false;
}

static int source_symbol(const tw_runner *r) {
    return tw_size_symbol(r->model->graph->inputs.items[r->source]->type.dims[1]);
}

static bool has_decoder_form(tw_runner *r) {
    const tw_graph *graph = r->model->graph;
    int found = 0;
    for (int i = 0; i < graph->sizes.symbols.count; i++)
        for (int symbol = 0; symbol < TW_STEP_SYMBOLS; symbol++)
            if (!strcmp(graph->sizes.symbols.items[i].name, SYMBOL_NAMES[symbol]))
                r->symbols[symbol] = i, found++;
    if (found != TW_STEP_SYMBOLS || graph->sizes.symbols.count > MOST_SYMBOLS ||
        graph->last->operand_count != 1)
        return false;
    memset(r->roles, -1, sizeof r->roles);
    for (int i = 0; i < graph->inputs.count; i++)
        if (!takes_input(r, i)) return false;
    for (int role = 0; role < TW_STEP_ROLES; role++)
        if (r->roles[role] < 0) return false;
    const bool has_length = r->source >= 0 && source_symbol(r) >= 0;
    if (graph->sizes.symbols.count != TW_STEP_SYMBOLS + has_length) return false;
    const tw_type *logits = &tw_operand(graph->last, 0)->type;
    const int rows =
        logits->rank == 3 && tw_size_is(logits->dims[1], 1) ? CONSTANT : TW_STEP_TOKENS;
    if (!has_shape(r, logits, 3, (int[]){TW_STEP_BATCH, rows, CONSTANT})) return false;
    r->vocabulary = logits->dims[2].constant;
    return r->vocabulary > 0 && r->vocabulary <= INT32_MAX;
}

bool tw_take_weights(const tw_model *model, tw_tensor *inputs, tw_error *error) {
    for (int i = 0; i < model->inputs.count; i++) {
        const tw_model_input *input = &model->inputs.items[i];
        inputs[i] = input->tensor;
        if (input->is_held && !input->tensor.data && tw_tensor_elements(&input->tensor) > 0)
            return tw_fail(error, TW_ERROR_INPUT, "%s was exported without weights, such as '%s'",
                           model->path, input->name);
    }
    return true;
}

static bool compile_step(tw_runner *r, tw_engine *engine, tw_error *error) {
    r->program = tw_compile(engine, r->model->graph, error);
    if (!r->program || r->source < 0) return r->program != NULL;
    const bool is_split = tw_split_at_source(r->program, r->model, r->source, &r->halves, error);
    tw_program_free(r->program);
    r->program = is_split ? tw_compile(engine, r->halves.decoder, error) : NULL;
    if (!r->program) return false;
    r->encoder = tw_compile(engine, r->halves.encoder, error);
    if (!r->encoder) return false;
    r->program->of_encoder_decoder = r->encoder->of_encoder_decoder = true;
    return true;
}

static int input_count(const tw_runner *r) {
    return (r->encoder ? r->halves.decoder : r->model->graph)->inputs.count;
}

tw_runner *tw_runner_create(tw_engine *engine, const tw_model *model, tw_error *error) {
    tw_error_clear(error);
    tw_runner *r = calloc(1, sizeof *r);
    if (!r) return tw_no_memory(error);
    *r = (tw_runner){.model = model, .source = -1};
    if (!model->decoder.is_decoder || !has_decoder_form(r)) {
        tw_error_set(error, TW_ERROR_INPUT, "%s is not a decoder as 'tensorweld export' writes one",
                     model->path);
    } else if (compile_step(r, engine, error)) {
        r->inputs = calloc((size_t)input_count(r), sizeof *r->inputs);
        if (r->inputs ? tw_take_weights(model, r->inputs, error) : tw_fail_memory(error)) return r;
    }
    tw_runner_free(r);
    return NULL;
}

void tw_runner_free(tw_runner *runner) {
    if (!runner) return;
    tw_program_free(runner->program);
    tw_program_free(runner->encoder);
    tw_graph_free(runner->halves.encoder);
    tw_graph_free(runner->halves.decoder);
    free(runner->inputs);
    free(runner);
}

int64_t tw_runner_vocabulary(const tw_runner *runner) {
    return runner->vocabulary;
}

tw_program *tw_runner_program(const tw_runner *runner) {
    return runner->program;
}

tw_kv_cache *tw_runner_create_cache(const tw_runner *runner, int64_t batch, tw_error *error) {
    tw_error_clear(error);
    const tw_graph *graph = runner->model->graph;
    tw_tensor *types = calloc((size_t)graph->inputs.count, sizeof *types);
    if (!types) return tw_no_memory(error);
    int count = 0, states = 0;
    for (tw_written kind = TW_WRITTEN_KV; kind <= TW_WRITTEN_STATE; kind++) {
        for (int i = 0; i < graph->inputs.count; i++) {
            if (tw_written_kind(runner, i) != kind) continue;
            tw_type_evaluate(&graph->inputs.items[i]->type, (int64_t[MOST_SYMBOLS]){0},
                             &types[count++], error);
            states += kind == TW_WRITTEN_STATE;
        }
    }
    tw_kv_cache *cache = tw_failed(error)
                             ? NULL
                             : tw_kv_cache_with_states(types, count - states, states, batch, error);
    free(types);
    return cache;
}

/* Steps */

typedef struct step {
    tw_runner *runner;
    tw_sequence *const *sequences;
    int64_t batch;
    tw_step_context context;
    const tw_host *host;
    tw_source *source;
} step;

/* Checks the sequences, and marks their padding. */
static bool read_sequences(const step *s, bool *is_token, tw_error *error) {
    for (int64_t row = 0, length; row < s->batch; row++, is_token += length) {
        const int64_t *tokens = tw_sequence_tokens(s->sequences[row], &length);
        if (length != s->context.length || length <= s->context.past_length)
            return tw_fail(error, TW_ERROR_INPUT,
                           "a step needs sequences of one length, which is above their cache's");
        for (int64_t i = s->context.past_length; i < length; i++)
            if (tokens[i] < TW_NO_TOKEN || tokens[i] >= s->runner->vocabulary)
                return tw_fail(error, TW_ERROR_INDEX,
                               "the token %" PRId64 " is not among the vocabulary's %" PRId64,
                               tokens[i], s->runner->vocabulary);
        for (int64_t i = 0; i < length; i++)
            is_token[i] = tokens[i] != TW_NO_TOKEN;
    }
    return true;
}

/* The program checks their types. */
static bool bind_cache(tw_runner *r, const tw_kv_cache *cache, tw_error *error) {
    int buffers = tw_kv_cache_describe(cache).buffer_count, states = tw_kv_cache_state_count(cache);
    for (int i = r->model->inputs.count - 1; i >= 0; i--) {
        const tw_written written = tw_written_kind(r, i);
        if (written == TW_WRITTEN_KV && --buffers >= 0)
            r->inputs[i] = tw_kv_cache_buffer(cache, buffers);
        if (written == TW_WRITTEN_STATE && --states >= 0)
            r->inputs[i] = tw_kv_cache_state(cache, states);
    }
    return (buffers == 0 && states == 0) ||
           tw_fail(error, TW_ERROR_INPUT, "the KV cache is of another model");
}

/* Padding has the id 0. */
static void fill_ids(const step *s, int64_t *ids, int64_t count) {
    for (int64_t row = 0, length; row < s->batch; row++) {
        const int64_t *tokens = tw_sequence_tokens(s->sequences[row], &length);
        for (int64_t i = s->context.past_length; i < s->context.past_length + count; i++)
            *ids++ = tokens[i] == TW_NO_TOKEN ? 0 : tokens[i];
    }
}

static void read_last_logits(const tw_tensor *output, float *logits) {
    const size_t size = tw_dtype_size(output->dtype), vocabulary = (size_t)output->shape[2];
    for (int64_t row = 0; row < output->shape[0]; row++, logits += vocabulary) {
        const char *last =
            (char *)output->data + (size_t)((row + 1) * output->shape[1] - 1) * vocabulary * size;
        if (output->dtype == TW_BF16) {
            for (size_t i = 0; i < vocabulary; i++)
                logits[i] = tw_bf16_to_float(((const uint16_t *)last)[i]);
        } else {
            for (size_t i = 0; i < vocabulary; i++)
                logits[i] = (float)tw_load_double(last + i * size, output->dtype);
        }
    }
}

bool tw_allocate_like(const tw_value *value, const int64_t *symbols, tw_tensor *tensor,
                      tw_error *error) {
    if (!tw_type_evaluate(&value->type, symbols, tensor, error)) return false;
    tensor->data = malloc((size_t)tw_tensor_elements(tensor) * tw_dtype_size(tensor->dtype) + 1);
    return tensor->data || tw_fail_memory(error);
}

/* The step's other inputs are in place, and give the encoder its symbols. */
static bool bind_source(const step *s, int64_t *symbols, tw_error *error) {
    tw_runner *r = s->runner;
    tw_source *source = s->source;
    const tw_node *outputs = r->halves.encoder->last;
    const int count = outputs->operand_count, given = r->model->inputs.count;
    r->inputs[r->source] = source->given;
    if (!source->encoded) {
        if (source_symbol(r) >= 0) symbols[source_symbol(r)] = source->given.shape[1];
        source->encoded = calloc((size_t)count + 1, sizeof *source->encoded);
        if (!source->encoded) return tw_fail_memory(error);
        source->encoded_count = count;
        bool ran = true;
        for (int i = 0; ran && i < count; i++)
            ran = tw_allocate_like(tw_operand(outputs, i), symbols, &source->encoded[i], error);
        if (!ran ||
            !tw_program_run(r->encoder, r->inputs, given, source->encoded, count, s->host, error)) {
            tw_source_forget_encoded(source);
            return false;
        }
    }
    memcpy(r->inputs + given, source->encoded, (size_t)count * sizeof *r->inputs);
    return true;
}

/* The buffers keep their strides. */
static void cut_cache(tw_runner *r, int64_t length) {
    for (int i = 0; i < r->model->inputs.count; i++)
        if (tw_written_kind(r, i) == TW_WRITTEN_KV) r->inputs[i].shape[2] = length;
}

/* Runs the `count` tokens after the past. `logits` is NULL unless they end the step. */
static bool run_chunk(const step *s, int64_t count, int64_t capacity, float *logits,
                      tw_error *error) {
    tw_runner *r = s->runner;
    const tw_graph *graph = r->model->graph;
    if (r->model->decoder.exact_capacity) {
        capacity = s->context.past_length + count;
        cut_cache(r, capacity);
    }
    int64_t symbols[MOST_SYMBOLS] = {0};
    symbols[r->symbols[TW_STEP_BATCH]] = s->batch;
    symbols[r->symbols[TW_STEP_TOKENS]] = count;
    symbols[r->symbols[TW_STEP_CAPACITY]] = capacity;
    tw_tensor output = {0}, given[TW_STEP_ROLES] = {0};
    bool ran = tw_allocate_like(tw_operand(graph->last, 0), symbols, &output, error);
    for (int role = 0; ran && role < TW_STEP_ROLES; role++) {
        ran = tw_allocate_like(graph->inputs.items[r->roles[role]], symbols, &given[role], error);
        if (ran && role == TW_STEP_IDS) fill_ids(s, given[role].data, count);
        if (ran && role != TW_STEP_IDS)
            tw_step_fill(&s->context, TW_STEP_ROLE_NAMES[role], &given[role]);
        r->inputs[r->roles[role]] = given[role];
    }
    ran = ran && (!s->source || bind_source(s, symbols, error)) &&
          tw_program_run(r->program, r->inputs, input_count(r), &output, 1, s->host, error);
    if (ran && logits) read_last_logits(&output, logits);
    for (int role = 0; role < TW_STEP_ROLES; role++)
        free(given[role].data);
    free(output.data);
    return ran;
}

void tw_explain_length(const tw_model *model, int64_t length, tw_error *error) {
    const int64_t most = model->decoder.max_length;
    if (error->status == TW_ERROR_INDEX && most > 0 && length > most)
        tw_error_prefix(error,
                        "the model has positions for %" PRId64 " tokens, not for %" PRId64 ": ",
                        most, length);
}

static bool run_chunks(step *s, int64_t capacity, float *logits, tw_error *error) {
    const int64_t length = s->context.length, window = s->runner->model->decoder.cache_window;
    if (window > 0 && s->context.past_length >= window)
        s->context.first_visible = s->context.past_length - window + 1;
    /* Code that knows the length may use it for any token. */
    const int64_t longest = s->runner->model->decoder.exact_capacity ? length : CHUNK_TOKENS;
    for (int64_t *past = &s->context.past_length, end; *past < length; *past = end) {
        end = tw_step_chunk_end(length, *past, longest, false);
        if (run_chunk(s, end - *past, capacity, end == length ? logits : NULL, error)) continue;
        tw_explain_length(s->runner->model, length, error);
        return false;
    }
    return true;
}

bool tw_runner_step_from(tw_runner *runner, tw_source *source, tw_kv_cache *cache,
                         tw_sequence *const *sequences, float *logits, const tw_host *host,
                         tw_error *error) {
    tw_error_clear(error);
    if (runner->encoder && !source)
        return tw_fail(error, TW_ERROR_UNSUPPORTED,
                       "%s is an encoder-decoder, which only a generator can give a source",
                       runner->model->path);
    const tw_kv_cache_info held = tw_kv_cache_describe(cache);
    int64_t length;
    tw_sequence_tokens(sequences[0], &length);
    bool *is_token = calloc((size_t)held.batch, (size_t)length + 1);
    if (!is_token) return tw_fail_memory(error);
    step s = {runner, sequences, held.batch, {held.length, length, .is_token = is_token},
              host,   source};
    bool ran = read_sequences(&s, is_token, error) && tw_kv_cache_reserve(cache, length, error) &&
               bind_cache(runner, cache, error);
    if (ran) s.context.past_length = tw_kv_cache_begin_step(cache);
    ran = ran && run_chunks(&s, tw_kv_cache_describe(cache).capacity, logits, error);
    if (ran) tw_kv_cache_end_step(cache, length);
    free(is_token);
    return ran;
}

bool tw_runner_step(tw_runner *runner, tw_kv_cache *cache, tw_sequence *const *sequences,
                    float *logits, const tw_host *host, tw_error *error) {
    return tw_runner_step_from(runner, NULL, cache, sequences, logits, host, error);
}
