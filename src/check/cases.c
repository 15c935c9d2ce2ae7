/* Making the cases that a rule is tried on. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "check/checker.h"
#include "import/aten.h"
#include "ir/json.h"
#include "rewrite/traced.h"

/* One rank's part of a case. */
typedef struct case_part {
    tw_checker *checker;
    const tw_rule *rule;
    tw_case *made;
    int rank;
    tw_graph *graph;
    bool is_guessed;
} case_part;

/* Foreign operators */

static tw_param parameter_of(const char *word) {
    static const struct {
        const char *name;
        tw_param_kind kind;
    } KINDS[] = {{"tensor", TW_PARAM_TENSOR}, {"tensors", TW_PARAM_TENSORS},
                 {"float", TW_PARAM_FLOAT},   {"int", TW_PARAM_SIZE},
                 {"ints", TW_PARAM_SIZES},    {"bool", TW_PARAM_BOOL},
                 {"dtype", TW_PARAM_DTYPE},   {"str", TW_PARAM_STRING}};
    const char *kind = word + strcspn(word, ": ");
    kind += *kind == ':';
    const size_t length = strcspn(kind, "? ");
    tw_param param = {.name = "operand", .kind = TW_PARAM_TENSOR, .nullable = kind[length] == '?'};
    for (int i = 0; i < TW_COUNT_OF(KINDS); i++)
        if (strlen(KINDS[i].name) == length && !strncmp(KINDS[i].name, kind, length))
            param.kind = KINDS[i].kind;
    return param;
}

static void find_parameters(void *context, const tw_statement *statement, tw_param *params) {
    const tw_check_host *host = ((case_part *)context)->checker->settings->host;
    const char *signature = host->signature(host->context, statement->foreign->name);
    for (int i = 0; i < statement->arg_count; i++) {
        const char *keyword = statement->foreign->keywords[i], *word = signature ? signature : "";
        const size_t length = keyword ? tw_plain_length(keyword) : 0;
        for (int at = 0; *word; at++, word += strspn(word, " ")) {
            if (keyword ? !strncmp(word, keyword, length) && word[length] == ':' : at == i) break;
            word += strcspn(word, " ");
        }
        params[i] = parameter_of(word);
        /* ATen's arithmetic declares a tensor, and takes a number too. */
        if (i > 0 && params[i].kind == TW_PARAM_TENSOR &&
            tw_aten_is_known(statement->foreign->name))
            params[i].kind = TW_PARAM_OPERAND;
    }
}

typedef TW_VECTOR(int64_t) integers;

static void collect_integers(tw_arena *arena, const tw_arg *args, int count, integers *found) {
    for (int i = 0; i < count; i++) {
        int64_t value = 0;
        if (args[i].kind == TW_ARG_LIST)
            collect_integers(arena, args[i].items, args[i].count, found);
        if (args[i].kind != TW_ARG_SIZE) continue;
        tw_size_evaluate(args[i].size, NULL, &value);
        TW_PUSH(arena, *found, value);
    }
}

static bool find_types(void *context, tw_node *node) {
    case_part *m = context;
    const tw_check_host *host = m->checker->settings->host;
    tw_arena *arena = &m->graph->arena;
    tw_tensor *operands = TW_NEW(arena, tw_tensor, node->operand_count), results[TW_MAX_RESULTS];
    tw_error cause = {0};
    for (int i = 0; i < node->operand_count; i++)
        if (!tw_type_evaluate(&tw_operand(node, i)->type, NULL, &operands[i], &cause)) return false;
    integers found = {0};
    collect_integers(arena, node->args, node->arg_count, &found);
    if (m->made->ranks > 1) {
        TW_PUSH(arena, found, m->rank);
        TW_PUSH(arena, found, m->made->ranks);
    }
    const tw_foreign_call call = {.name = node->foreign->name,
                                  .number = -1,
                                  .operand_count = node->operand_count,
                                  .operands = operands,
                                  .integer_count = found.count,
                                  .integers = found.items,
                                  .result_count = node->result_count,
                                  .arguments = tw_json_call(arena, node)};
    m->made->effort++;
    if (tw_failed(m->checker->error) || !host->describe(host->context, &call, results, &cause)) {
        if (tw_failed(&cause))
            tw_error_set(cause.status == TW_ERROR_HOST ? m->checker->error : &m->made->refusal,
                         cause.status, "%s", cause.message);
        return false;
    }
    for (int i = 0; i < node->result_count; i++) {
        node->results[i].type = (tw_type){.dtype = results[i].dtype, .rank = results[i].rank};
        for (int axis = 0; axis < results[i].rank; axis++)
            node->results[i].type.dims[axis] = tw_size_of(results[i].shape[axis]);
    }
    return true;
}

/* Rules from files */

/* Takes the two sides of the first rewrite that the engine would make, and lets none happen. */
static bool take_sides(void *context, const tw_match *match, tw_outcome *outcome) {
    case_part *m = context;
    if (m->made->before.texts[m->rank]) return false;
    m->made->attends = tw_rule_attends(match->rule);
    m->made->routes = tw_rule_routes(match->rule);
    for (int v = 0; v < match->rule->variables.count; v++) {
        tw_value *value = tw_arg_value(match->bindings[v]);
        if (value && !value->name) value->name = match->rule->variables.items[v].name;
    }
    tw_take_sides(m->graph, match->rule, outcome, m->rank, &m->made->before, &m->made->after,
                  m->checker->error);
    return false;
}

static bool apply_rule(void *context) {
    case_part *m = context;
    tw_case *made = m->made;
    tw_guesser guesser = {
        m->graph,   made->seed,          made->dtype, made->scale,
        m->rank,    made->ranks,         m,           .parameters = find_parameters,
        find_types, .width = made->width};
    if (m->is_guessed && !tw_guess_instance(&guesser, m->rule)) return false;
    tw_rewriter rewriter = {.graph = m->graph,
                            .tokens = m->rule->first_token,
                            .error = m->checker->error,
                            .supervisor = {m, .permits = take_sides}};
    tw_rewrite(&rewriter, &m->rule, 1);
    if (rewriter.misses.count > 0) {
        tw_error_clear(&made->refusal);
        tw_error_set(&made->refusal, TW_ERROR_UNSUPPORTED, "%s", rewriter.misses.items->reason);
    }
    return made->before.texts[m->rank] && made->after.texts[m->rank];
}

/* Frees the graph, which may be NULL. */
static bool make_part(case_part m) {
    m.made->before.ranks = m.made->after.ranks = m.rank + 1;
    bool made = m.graph && tw_arena_try(&m.graph->arena, apply_rule, &m, m.checker->error);
    tw_graph_free(m.graph);
    return made;
}

bool tw_guess_case(tw_checker *checker, const tw_rule *rule, tw_case *made) {
    for (int rank = 0; rank < made->ranks; rank++)
        if (!make_part(
                (case_part){checker, rule, made, rank, tw_graph_create(checker->error), true}))
            return false;
    return true;
}

static size_t word_length(const char *at) {
    return strspn(at, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.");
}

bool tw_example_has_rank(const char *example) {
    for (const char *at = example; *at; at += word_length(at) ? word_length(at) : 1)
        if (word_length(at) == 4 && !strncmp(at, "RANK", 4)) return true;
    return false;
}

/* An example's bf16 stands for each float dtype, RANK for the rank and GROUP for all ranks. */
static char *fill_example(const char *example, const tw_case *made, int rank, tw_error *error) {
    tw_text text = {0};
    for (const char *at = example; *at;) {
        const size_t length = word_length(at);
        if (length == 4 && !strncmp(at, "bf16", 4)) {
            tw_text_add(&text, tw_dtype_name(made->dtype));
        } else if (length == 4 && !strncmp(at, "RANK", 4)) {
            tw_text_printf(&text, "%d", rank);
        } else if (length == 5 && !strncmp(at, "GROUP", 5)) {
            for (int i = 0; i < made->ranks; i++)
                tw_text_printf(&text, "%s%d%s", i ? ", " : "[", i, i == made->ranks - 1 ? "]" : "");
        } else {
            tw_text_printf(&text, "%.*s", length ? (int)length : 1, at);
        }
        at += length ? length : 1;
    }
    return tw_text_finish(&text, error);
}

bool tw_example_case(tw_checker *checker, const tw_rule *rule, const char *example, tw_case *made) {
    for (int rank = 0; rank < made->ranks; rank++) {
        char *text = fill_example(example, made, rank, checker->error);
        if (!text) return false;
        tw_graph *graph = tw_graph_parse(text, strlen(text), "its example", &made->refusal);
        free(text);
        if (made->refusal.status == TW_ERROR_MEMORY) (void)tw_fail_memory(checker->error);
        if (!make_part((case_part){checker, rule, made, rank, graph, false})) return false;
    }
    return true;
}

/* Traced rules */

static bool ends_an_input(const tw_graph *example, int64_t size) {
    for (int i = 0; i < example->inputs.count; i++) {
        const tw_type *type = &example->inputs.items[i]->type;
        if (type->rank > 0 && tw_size_is(tw_dim(type, -1), size)) return true;
    }
    return false;
}

/* Equal sizes of the example stay equal. In a wide case, the first input's rows get the width, and
 * those of the others may grow in proportion. */
static int64_t vary_size(const tw_graph *example, int64_t size, const tw_case *made) {
    const tw_type *first = &example->inputs.items[0]->type;
    const int64_t width = first->rank > 0 ? tw_dim(first, -1).constant : 0;
    uint64_t seed = tw_hash_mix(made->seed, (uint64_t)size);
    if (size == 1) return size;
    if (made->width && width > 0 && ends_an_input(example, size))
        return size == width || tw_chance(&seed, 60) ? made->width * size / width : size;
    return tw_chance(&seed, made->scale == 2 || made->width ? 60 : 0)
               ? size
               : tw_guess_size(&seed, made->scale);
}

static tw_type vary(const tw_graph *example, const tw_type *own, bool gains_axis,
                    const tw_case *made) {
    const tw_dtype first = example->inputs.items[0]->type.dtype;
    const bool follows = own->dtype == first && tw_dtype_is_float(first);
    tw_type type = {.dtype = follows ? made->dtype : own->dtype};
    if (gains_axis && own->rank < TW_MAX_RANK) type.dims[type.rank++] = tw_size_of(2);
    for (int axis = 0; axis < own->rank; axis++)
        type.dims[type.rank++] = tw_size_of(vary_size(example, own->dims[axis].constant, made));
    return type;
}

static bool is_epsilon(const tw_rule *outline, const tw_scalar *scalar) {
    for (int v = 0; v < outline->variables.count; v++)
        if (!strcmp(outline->variables.items[v].name, scalar->name))
            return tw_is_epsilon(outline, v);
    return false;
}

static char *guess_arguments(const tw_graph *example, const tw_rule *outline, const tw_case *made,
                             tw_error *error) {
    const tw_replacement *traced = outline->traced;
    uint64_t seed = made->seed;
    const tw_type *first = &example->inputs.items[0]->type;
    const bool batched = tw_chance(&seed, 25);
    const int broadcast =
        tw_chance(&seed, made->width ? 0 : 35) ? tw_random_below(&seed, example->inputs.count) : -1;
    tw_text text = {0};
    for (int i = 0; i < example->inputs.count; i++) {
        const tw_value *input = example->inputs.items[i];
        tw_type type =
            vary(example, &input->type, batched && tw_same_shape(&input->type, first), made);
        if (i == broadcast && type.rank == 1 && tw_chance(&seed, 50))
            type.dims[type.rank++] = tw_size_of(1);
        else if (i == broadcast && type.rank > 0)
            type.dims[tw_random_below(&seed, type.rank)] = tw_size_of(1);
        tw_text_printf(&text, "%s\"%s\": {", i ? ", " : "{", input->name);
        tw_json_type(&text, &type);
        tw_text_add(&text, "}");
    }
    for (int i = 0; i < traced->scalar_count; i++) {
        const tw_scalar *scalar = &traced->scalars[i];
        const bool is_whole = scalar->example == floor(scalar->example);
        tw_text_printf(&text, ", \"%s\": ", scalar->name);
        tw_text_add_float(&text, is_whole ? scalar->example + tw_chance(&seed, 30)
                                          : tw_guess_number(&seed, is_epsilon(outline, scalar)));
    }
    tw_text_add(&text, "}");
    return tw_text_finish(&text, error);
}

static bool import_and_find_attention(void *context) {
    tw_graph *graph = context;
    tw_import_aten(graph);
    return graph->op_counts[TW_OP_ATTENTION] > 0;
}

/* The engine refuses a match whose sides have different types, so that is no case. */
static void study_sides(const char *pattern, const char *replacement, tw_case *c, tw_error *error) {
    tw_graph *old = tw_graph_parse(pattern, strlen(pattern), "<pattern>", error);
    tw_graph *made =
        old ? tw_graph_parse(replacement, strlen(replacement), "<replacement>", error) : NULL;
    if (made && tw_check_output_types(old, made, error))
        c->attends = tw_arena_try(&old->arena, import_and_find_attention, old, error) ||
                     tw_arena_try(&made->arena, import_and_find_attention, made, error);
    if (error->status == TW_ERROR_INPUT) error->status = TW_ERROR_UNSUPPORTED;
    tw_graph_free(old);
    tw_graph_free(made);
}

bool tw_case_accepts(tw_checker *checker, const tw_rule *rule, tw_case *made,
                     const tw_tensors *inputs) {
    const tw_replacement *traced = rule->traced;
    if (!traced || !traced->accepts) return true;
    tw_text text = {0};
    tw_text_add(&text, "{\"inputs\": {}, \"nodes\": [], \"strides\": [");
    for (int i = 0; inputs && i < inputs->count; i++) {
        tw_text_add(&text, i ? ", [" : "[");
        for (int axis = 0; axis < inputs->items[i].rank; axis++)
            tw_text_printf(&text, "%s%" PRId64, axis ? ", " : "", inputs->items[i].strides[axis]);
        tw_text_add(&text, "]");
    }
    tw_text_add(&text, "]}");
    tw_error cause = {0};
    char *match = tw_text_finish(&text, &cause);
    const bool accepted = match && traced->accepts(traced->context, made->arguments, match, &cause);
    free(match);
    tw_route_failure(&cause, &made->refusal, checker->error);
    return accepted;
}

bool tw_traced_case(tw_checker *checker, const tw_rule *outline, tw_case *made) {
    const tw_replacement *traced = outline->traced;
    tw_error cause = {0};
    const char *pattern = traced->patterns[0], *replacement = NULL;
    tw_graph *example = tw_graph_parse(pattern, strlen(pattern), "<pattern>", &cause);
    made->arguments = example ? guess_arguments(example, outline, made, &cause) : NULL;
    made->effort++;
    if (made->arguments &&
        traced->trace(traced->context, made->arguments, &pattern, &replacement, &cause)) {
        study_sides(pattern, replacement, made, &cause);
        made->before = (tw_rank_graphs){.ranks = 1, .texts = {strdup(pattern)}};
        made->after = (tw_rank_graphs){.ranks = 1, .texts = {strdup(replacement)}};
        if (!made->before.texts[0] || !made->after.texts[0]) (void)tw_fail_memory(&cause);
    }
    tw_graph_free(example);
    tw_route_failure(&cause, &made->refusal, checker->error);
    return made->before.ranks > 0 && !tw_failed(&cause) &&
           tw_case_accepts(checker, outline, made, NULL);
}
