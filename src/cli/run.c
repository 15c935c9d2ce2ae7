/* tensorweld run: one call, on the tensors of safetensors files. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/safetensors.h"
#include "cli/workload.h"

enum { SHOWN_VALUES = 6 };

typedef struct job {
    const invocation *call;
    compiled graph;
    tensor_file files[MAX_ARGUMENTS];
    const tw_tensor **given; /* by input */
    workload work;
} job;

/* A later file wins, and any wins over the model's own tensors. */
static bool read_files(job *j, tw_error *error) {
    j->given = calloc((size_t)j->work.input_count + 1, sizeof *j->given);
    if (!j->given) return fail(error, TW_ERROR_MEMORY, "out of memory");
    for (int f = 0; f < j->call->input_count; f++) {
        if (!safetensors_open(j->call->input_paths[f], &j->files[f], error)) return false;
        for (int i = 0; i < j->files[f].count; i++) {
            named_tensor *named = &j->files[f].tensors[i];
            int input = find_input(&j->graph, named->name);
            named->tensor.is_mapped = true;
            named->tensor.identity = (uint64_t)input + 1;
            if (input >= 0)
                j->given[input] = &named->tensor;
            else if (is_first_rank())
                fprintf(stderr, "tensorweld: %s: the graph has no input '%s', so it is not used\n",
                        j->call->input_paths[f], named->name);
        }
    }
    return true;
}

static const tw_tensor *given_as(const job *j, const char *name, int rank) {
    int input = find_input(&j->graph, name);
    return input >= 0 && j->given[input] && j->given[input]->rank == rank ? j->given[input] : NULL;
}

/* A decoder needs only its tokens. Sets the symbols, and the count of the tokens in the cache. */
static bool size_step(job *j, tw_error *error) {
    const tw_tensor *ids = given_as(j, "input_ids", 2), *mask = given_as(j, "attention_mask", 2);
    const tw_tensor *past = given_as(j, "past_length", 0), *keys = given_as(j, "keys_0", 4);
    int64_t *capacity = find_symbol(&j->graph, "capacity"), *context = &j->work.context;
    if (past && past->dtype == TW_I64) memcpy(context, past->data, sizeof *context);
    if (*context < 0 || *context > INT32_MAX || (*context > 0 && !keys))
        return fail(error, TW_ERROR_INPUT, "past_length is %" PRId64 ", but %s", *context,
                    keys ? "no cache is that long" : "no cache is given");
    if (!ids) return true;
    *find_symbol(&j->graph, "batch") = ids->shape[0];
    *find_symbol(&j->graph, "tokens") = ids->shape[1];
    if (keys || mask)
        *capacity = keys ? keys->shape[2] : mask->shape[1];
    else if (!is_size_given(j->call, "capacity"))
        *capacity = ids->shape[1];
    return ids->shape[1] <= *capacity - *context ||
           fail(error, TW_ERROR_INPUT,
                "the cache has room for %" PRId64 " tokens, but past_length and input_ids make "
                "%" PRId64 "; see --size capacity=N",
                *capacity, *context + ids->shape[1]);
}

static bool gather_inputs(job *j, tw_error *error) {
    bool is_step = is_decoder_step(&j->graph);
    if (is_step && !size_step(j, error)) return false;
    for (int i = 0; i < j->work.input_count; i++) {
        const char *name = tw_model_input_name(j->graph.model, i);
        const tw_tensor *held = tw_model_tensor(j->graph.model, i);
        const tw_tensor *source = j->given[i] ? j->given[i] : held;
        tw_input_info info;
        if (!tw_graph_input(j->graph.graph, i, j->graph.symbols, &info, error)) return false;
        if (source && (source->data || tw_tensor_elements(source) == 0)) {
            if (!workload_adopt(&j->work, i, source, info.is_stored, error)) return false;
        } else if (held) {
            return fail(error, TW_ERROR_INPUT,
                        "%s was exported without weights, and no --input file has '%s'",
                        j->call->graph_path, name);
        } else if (is_step && !workload_adopt(&j->work, i, &info.tensor, info.is_stored, error)) {
            return false;
        } else if (!is_step ||
                   !(workload_fill_step(&j->work, i, name, &j->graph) || info.is_stored)) {
            return fail(error, TW_ERROR_INPUT, "the graph's input '%s' is in no --input file",
                        name);
        }
    }
    return true;
}

static void print_result(const named_tensor *result) {
    const tw_tensor *tensor = &result->tensor;
    printf("%s: %s[", result->name, tw_dtype_name(tensor->dtype));
    for (int axis = 0; axis < tensor->rank; axis++)
        printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    printf("] =");
    for (int64_t i = 0; i < tw_tensor_elements(tensor) && i < SHOWN_VALUES; i++)
        printf(" %.7g", tw_tensor_get(tensor, i));
    puts(tw_tensor_elements(tensor) > SHOWN_VALUES ? " ..." : "");
}

/* The outputs, and then the inputs that the graph has written; but not among other processes, where
 * this one has only its own heads of a cache. */
static bool deliver(const job *j, tw_error *error) {
    const workload *work = &j->work;
    named_tensor *results =
        calloc((size_t)work->input_count + (size_t)work->output_count + 1, sizeof *results);
    if (!results) return fail(error, TW_ERROR_MEMORY, "out of memory");
    int count = 0;
    for (int i = 0; i < work->output_count; i++)
        results[count++] =
            (named_tensor){(char *)tw_model_output_name(j->graph.model, i), work->outputs[i]};
    bool withheld = false;
    for (int i = 0; i < work->input_count; i++) {
        withheld |= work->saved[i] && has_other_ranks();
        if (work->saved[i] && !withheld)
            results[count++] =
                (named_tensor){(char *)tw_model_input_name(j->graph.model, i), work->inputs[i]};
    }
    if (withheld)
        fputs("tensorweld: under mpirun, the inputs that the graph writes are left out\n", stderr);
    const char *path = j->call->output_path;
    for (int i = 0; !path && i < count; i++)
        print_result(&results[i]);
    bool written = !path || safetensors_write(path, results, count, error);
    free(results);
    return written;
}

bool command_run(invocation *call, tw_error *error) {
    job j = {.call = call};
    bool done = open_graph(call, &j.graph, error) && workload_start(&j.work, &j.graph, error) &&
                read_files(&j, error) && gather_inputs(&j, error) &&
                workload_finish(&j.work, &j.graph, error) &&
                workload_calibrate(&j.work, &j.graph, call, error) &&
                workload_run(&j.work, &j.graph, error) && (!is_first_rank() || deliver(&j, error));
    if (done && is_first_rank() && tw_rounding_applies(j.graph.engine))
        fputs("tensorweld: here int4 rounds to nearest; 'tensorweld export' calibrates it\n",
              stderr);
    workload_free(&j.work);
    close_graph(&j.graph);
    for (int i = 0; i < call->input_count; i++)
        safetensors_close(&j.files[i]);
    free(j.given);
    return done;
}
