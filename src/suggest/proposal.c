#include "suggest/proposal.h"

#include <inttypes.h>

enum { MOST_ROWS = 3 }; /* along each leading axis, in an example and a test */

/* Names */

static const tw_named *find(const tw_proposal *p, const void *key) {
    for (int i = 0; i < p->count; i++)
        if (p->named[i].key == key) return &p->named[i];
    return NULL;
}

static const char *name_of(const tw_proposal *p, const tw_value *value) {
    return find(p, value)->name;
}

static void add_named(tw_proposal *p, tw_named named, const char *wish) {
    for (int number = 1, i = 0; i >= 0; number++) {
        tw_text text = tw_text_over(named.name, sizeof named.name);
        tw_text_printf(&text, number == 1 ? "%s" : "%s%d", wish, number);
        for (i = p->count - 1; i >= 0 && strcmp(p->named[i].name, named.name) != 0;)
            i--;
    }
    p->named[p->count++] = named;
}

static const tw_param *parameter_of(const tw_node *node, const tw_arg *arg) {
    return &node->op
                ->params[arg >= node->args && arg < node->args + node->arg_count ? arg - node->args
                                                                                 : 0];
}

static bool name_operands(tw_proposal *p, const tw_node *node) {
    for (int i = 0; i < node->operand_count; i++) {
        const tw_value *operand = tw_operand(node, i);
        const tw_param *param = parameter_of(node, node->operands[i].arg);
        if (tw_cluster_has(p->cluster, operand->node) || find(p, operand)) continue;
        if (p->count == TW_MAX_PARAMS) return false;
        add_named(p, (tw_named){operand, .value = operand},
                  param->kind == TW_PARAM_TENSOR ? param->name : "x");
    }
    return true;
}

/* An exponent chooses another computation, and a setting with a default seldom differs. */
static void name_numbers(tw_proposal *p, const tw_node *node) {
    for (int i = 0; i < node->arg_count && p->count < TW_MAX_PARAMS; i++) {
        const tw_param *param = &node->op->params[i];
        if (node->args[i].kind == TW_ARG_FLOAT && !tw_node_is(node, TW_OP_POW) &&
            param->fallback.kind == TW_ARG_MISSING)
            add_named(p, (tw_named){&node->args[i], .number = node->args[i].number},
                      param->kind == TW_PARAM_FLOAT ? param->name : "number");
    }
}

static bool name_results(tw_proposal *p, const tw_node *node) {
    for (int i = 0; i < node->result_count; i++) {
        const tw_value *result = &node->results[i];
        char wish[TW_LONGEST_NAME];
        tw_text_printf((tw_text[]){tw_text_over(wish, sizeof wish)},
                       node->result_count > 1 ? "%s" : "%.32s_out",
                       node->result_count > 1 ? node->op->results[i] : node->op->name);
        add_named(p, (tw_named){result, .value = result}, wish);
        if (!tw_cluster_gives(p->cluster, result)) continue;
        if (p->result_count == TW_MAX_RESULTS) return false;
        p->results[p->result_count++] = result;
    }
    return true;
}

bool tw_propose(const tw_cluster *cluster, tw_proposal *p) {
    p->cluster = cluster;
    p->count = p->result_count = 0;
    for (int i = 0; i < cluster->count; i++)
        if (!name_operands(p, cluster->nodes[i])) return false;
    for (int i = 0; i < cluster->count; i++)
        name_numbers(p, cluster->nodes[i]);
    p->parameter_count = p->count;
    for (int i = 0; i < cluster->count; i++)
        if (!name_results(p, cluster->nodes[i])) return false;
    return true;
}

/* Types */

/* A narrow float is that of an operand, where one has it, so that the rule serves for both. */
static const tw_named *model_of(const tw_proposal *p, tw_arg dtype) {
    for (int i = 0; dtype.kind == TW_ARG_DTYPE &&
                    (dtype.dtype == TW_BF16 || dtype.dtype == TW_F16) && i < p->parameter_count;
         i++)
        if (p->named[i].value && p->named[i].value->type.dtype == dtype.dtype) return &p->named[i];
    return NULL;
}

static void write_regrouping(tw_text *text, const tw_proposal *p, const tw_node *reshape) {
    const char *x = name_of(p, tw_operand(reshape, 0));
    const int64_t size = tw_dim(&reshape->results->type, -1).constant;
    if (reshape->results->type.rank > tw_operand(reshape, 0)->type.rank)
        tw_text_printf(text, "leading(%s) + [dim(%s, -1) // %" PRId64 ", %" PRId64 "]", x, x, size,
                       size);
    else
        tw_text_printf(text, "leading(leading(%s)) + [dim(%s, -2) * dim(%s, -1)]", x, x, x);
}

/* Where rows are regrouped, the axis before the last may be a part of the row. */
static void write_small_shape(tw_text *text, const tw_proposal *p, const tw_type *type,
                              const int64_t *symbols) {
    int rank = TW_MAX_RANK;
    for (int i = 0; i < p->cluster->count; i++)
        rank = (int)tw_min(rank, tw_min(p->cluster->nodes[i]->results->type.rank,
                                        tw_node_is(p->cluster->nodes[i], TW_OP_RESHAPE)
                                            ? tw_operand(p->cluster->nodes[i], 0)->type.rank
                                            : rank));
    for (int axis = 0; axis < type->rank; axis++) {
        int64_t size = 1;
        tw_size_evaluate(type->dims[axis], symbols, &size);
        tw_text_printf(text, "%s%" PRId64, axis ? ", " : "[",
                       axis < tw_min(rank, type->rank) - 1 ? tw_min(size, MOST_ROWS) : size);
    }
    tw_text_add(text, type->rank ? "]" : "[]");
}

/* Statements */

typedef enum place { IN_DEFINITION, IN_PATTERN, IN_EXAMPLE } place;

static void write_argument(tw_text *text, const tw_proposal *p, const tw_node *node,
                           const tw_arg *arg, place where, const int64_t *symbols) {
    const tw_named *model = where == IN_EXAMPLE ? NULL : model_of(p, *arg),
                   *number = where == IN_EXAMPLE ? NULL : find(p, arg);
    if (arg->kind == TW_ARG_TENSOR || number) {
        tw_text_add(text, number ? number->name : name_of(p, arg->value));
    } else if (model) {
        tw_text_printf(text, where == IN_PATTERN ? "%s_dtype" : "dtype(%s)", model->name);
    } else if (tw_node_is(node, TW_OP_RESHAPE)) {
        if (where == IN_DEFINITION) write_regrouping(text, p, node);
        if (where == IN_PATTERN) tw_text_add(text, "_");
        if (where == IN_EXAMPLE) write_small_shape(text, p, &node->results->type, symbols);
    } else if (arg->kind == TW_ARG_LIST) {
        for (int i = 0; i < arg->count; i++) {
            tw_text_add(text, i ? ", " : "[");
            write_argument(text, p, node, &arg->items[i], where, symbols);
        }
        tw_text_add(text, "]");
    } else {
        tw_arg_print(text, *arg, NULL);
    }
}

static void write_statements(tw_text *text, const tw_proposal *p, place where,
                             const int64_t *symbols) {
    for (int n = 0; n < p->cluster->count; n++) {
        const tw_node *node = p->cluster->nodes[n];
        for (int i = 0; i < node->result_count; i++)
            tw_text_printf(text, "%s%s", i ? ", " : "  ", name_of(p, &node->results[i]));
        tw_text_printf(text, " = %s(", node->op->name);
        for (int i = 0; i < node->arg_count; i++) {
            const tw_param *param = &node->op->params[i];
            if (tw_arg_identical(node->args[i], param->fallback)) continue;
            tw_text_add(text, i ? ", " : "");
            if (param->fallback.kind != TW_ARG_MISSING) tw_text_printf(text, "%s=", param->name);
            write_argument(text, p, node, &node->args[i], where, symbols);
        }
        tw_text_add(text, ")\n");
    }
}

static void write_results(tw_text *text, const tw_proposal *p) {
    for (int i = 0; i < p->result_count; i++)
        tw_text_printf(text, "%s%s", i ? ", " : "", name_of(p, p->results[i]));
}

static void write_call(tw_text *text, const tw_proposal *p, const char *name, bool declares) {
    write_results(text, p);
    tw_text_printf(text, " = " TW_SUGGESTED "%s(", name);
    for (int i = 0; i < p->parameter_count; i++)
        tw_text_printf(text, "%s%s%s", i ? ", " : "", p->named[i].name,
                       declares && !p->named[i].value ? ": float" : "");
    tw_text_add(text, ")");
}

/* Guards: what the kernel takes for granted */

static bool is_model(const tw_proposal *p, const tw_named *operand) {
    for (int n = 0; n < p->cluster->count; n++)
        for (int i = 0; i < p->cluster->nodes[n]->arg_count; i++)
            if (model_of(p, p->cluster->nodes[n]->args[i]) == operand) return true;
    return false;
}

static void write_guards(tw_text *text, const tw_proposal *p) {
    for (const tw_named *each = p->named; each < p->named + p->parameter_count; each++) {
        if (!each->value || tw_dtype_is_float(each->value->type.dtype))
            tw_text_printf(text, "  when is_%s(%s)", each->value ? "float" : "number", each->name);
        else
            tw_text_printf(text, "  when dtype(%s) == %s", each->name,
                           tw_dtype_name(each->value->type.dtype));
        if (is_model(p, each))
            tw_text_printf(text, " and %s_dtype == dtype(%s)", each->name, each->name);
        tw_text_add(text, "\n");
    }
    for (int n = 0; n < p->cluster->count; n++) {
        if (!tw_node_is(p->cluster->nodes[n], TW_OP_RESHAPE)) continue;
        tw_text_printf(text, "  when shape(%s) == ", name_of(p, p->cluster->nodes[n]->results));
        write_regrouping(text, p, p->cluster->nodes[n]);
        tw_text_add(text, "\n");
    }
    const char *first = name_of(p, p->results[0]);
    tw_text_printf(text, "  when rank(%s) > 0", first);
    for (int i = 1; i < p->result_count; i++)
        if (p->results[i]->type.rank == p->results[0]->type.rank)
            tw_text_printf(text, " and leading(%s) == leading(%s)", name_of(p, p->results[i]),
                           first);
    tw_text_add(text, "\n");
}

/* Files */

static void write_example(tw_text *text, const tw_proposal *p, const int64_t *symbols) {
    tw_text_add(text, "example {\n");
    for (const tw_named *each = p->named; each < p->named + p->parameter_count && each->value;
         each++) {
        tw_text_printf(text, "  input %s: %s", each->name, tw_dtype_name(each->value->type.dtype));
        write_small_shape(text, p, &each->value->type, symbols);
        tw_text_add(text, "\n");
    }
    write_statements(text, p, IN_EXAMPLE, symbols);
    tw_text_add(text, "  return ");
    write_results(text, p);
    tw_text_add(text, "\n}\n");
}

void tw_write_proposed_rules(tw_text *text, const tw_proposal *p, const char *name,
                             const int64_t *symbols) {
    tw_text_add(text, "tensorweld rules 1\noperands strided\n\ndefine ");
    write_call(text, p, name, true);
    tw_text_add(text, " {\n");
    write_statements(text, p, IN_DEFINITION, NULL);
    tw_text_printf(text, "}\n\nrule " TW_SUGGESTED "%s {\n", name);
    write_statements(text, p, IN_PATTERN, NULL);
    write_guards(text, p);
    tw_text_add(text, "} => {\n  ");
    write_call(text, p, name, false);
    tw_text_add(text, "\n}\n");
    if (symbols) write_example(text, p, symbols);
}

static const char TEST[] =
    "HERE, OPERATOR = Path(__file__).parent, f\"" TW_SUGGESTED "{NAME}\"\n"
    "RULES = HERE / f\"{NAME}.rules\"\n"
    "ACCELERATOR = torch.accelerator.current_accelerator() if torch.accelerator.is_available() "
    "else None\n"
    "if not ACCELERATOR:\n"
    "    os.environ[\"TRITON_INTERPRET\"] = \"1\"\n"
    "\n\n"
    "def tensor(dtype, shape):\n"
    "    \"\"\"Triton's interpreter does not round to bf16 as hardware does, so it gets "
    "f16.\"\"\"\n"
    "    if dtype == torch.bfloat16 and not ACCELERATOR:\n"
    "        dtype = torch.float16\n"
    "    values = torch.randn(shape) if dtype.is_floating_point else torch.randint(2, shape)\n"
    "    return values.to(ACCELERATOR, dtype)\n"
    "\n\n"
    "def test_the_rule_is_proved():\n"
    "    references = {OPERATOR: tensorweld.definition(OPERATOR, rules=RULES)}\n"
    "    result = tensorweld.check(RULES, prove=True, references=references)\n"
    "    assert result and not result.passed, result\n"
    "\n\n"
    "def test_the_kernel_agrees_with_the_definition():\n"
    "    torch.manual_seed(0)\n"
    "    arguments = [tensor(*each) if isinstance(each, tuple) else each for each in ARGUMENTS]\n"
    "    got = runpy.run_path(str(HERE / f\"{NAME}.py\"))[NAME](*arguments)\n"
    "    want = tensorweld.definition(OPERATOR, rules=RULES)(*arguments)\n"
    "    for ours, theirs in zip(got, want) if isinstance(want, tuple) else [(got, want)]:\n"
    "        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)\n"
    "        # Sums in another order, and the last bits of exp, move a few values by a step.\n"
    "        ours, theirs = ours.double(), theirs.double()\n"
    "        largest = theirs.nan_to_num(0, 0, 0).abs().max().item()\n"
    "        torch.testing.assert_close(ours, theirs, rtol=0, atol=largest / 8, equal_nan=True)\n"
    "        close = torch.isclose(ours, theirs, rtol=0, atol=largest / 2**16, equal_nan=True)\n"
    "        assert (~close).sum() <= 2 + close.numel() // 32\n";

void tw_write_proposed_test(tw_text *text, const tw_proposal *p, const char *name,
                            const int64_t *symbols) {
    tw_text_printf(
        text,
        "\"\"\"Run this with pytest. Without an accelerator, it uses Triton's "
        "interpreter.\"\"\"\n\n"
        "import os\nimport runpy\nfrom pathlib import Path\n\nimport tensorweld\nimport torch\n\n"
        "NAME = \"%s\"\nARGUMENTS = [\n",
        name);
    for (const tw_named *each = p->named; each < p->named + p->parameter_count; each++) {
        tw_text_add(text, each->value ? "    (torch." : "    float(\"");
        if (each->value) {
            tw_text_printf(text, "%s, ", tw_torch_dtype(each->value->type.dtype));
            write_small_shape(text, p, &each->value->type, symbols);
        } else {
            tw_text_add_float(text, each->number);
        }
        tw_text_printf(text, "%s),  # %s\n", each->value ? "" : "\"", each->name);
    }
    tw_text_printf(text, "]\n%s", TEST);
}
