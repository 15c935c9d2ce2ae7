/* What a dialect and the user's rules know of a host's custom operators. */
#include "passes/pipeline.h"

static bool calls(const tw_statement *statements, int count, const char *name) {
    for (int i = 0; i < count; i++)
        if (statements[i].foreign && tw_same_plain_name(statements[i].foreign->name, name))
            return true;
    return false;
}

static bool matches(const tw_rule *rule, const char *name) {
    return calls(rule->pattern.items, rule->pattern.count, name);
}

/* Deferring */

static const char DEFERRED[] = "quantize"; /* the pass after user.recognised */

/* The operator that the rule translates on the way in, or NULL. */
static const char *imported_by(const tw_rule *rule) {
    const tw_foreign *root = rule->pattern.items->foreign;
    const bool imports = !strcmp(rule->pass, "import") || !strcmp(rule->pass, DEFERRED);
    return rule->in_dialect && imports && root ? root->name : NULL;
}

void tw_defer_imports_for_rules(tw_rule_set *set) {
    tw_rule *const first = set->rules.items, *const end = first + set->rules.count;
    for (tw_rule *users = first; users < end; users++) {
        if (users->is_builtin || users->traced || strncmp(users->pass, "user", 4) != 0) continue;
        for (tw_rule *own = first; own < end; own++) {
            if (!imported_by(own) || !matches(users, imported_by(own))) continue;
            own->pass = DEFERRED;
            if (!strcmp(users->pass, "user")) users->pass = "user.recognised";
        }
    }
}

bool tw_defer_imports_for_text(tw_rule_set *set, const char *pattern) {
    bool any = false;
    for (int i = 0; i < set->rules.count; i++) {
        tw_rule *own = &set->rules.items[i];
        const char *name = own->pass == DEFERRED ? NULL : imported_by(own);
        for (const char *at = name ? strstr(pattern, name) : NULL; at; at = strstr(at + 1, name)) {
            if (at[strlen(name)] != '.' && at[strlen(name)] != '(') continue;
            own->pass = DEFERRED;
            any = true;
        }
    }
    return any;
}

/* Unknown operators */

static bool is_custom(const char *name) {
    static const char *const OTHERS[] = {"aten.", "prims.", "_c10d_functional.", "tensorweld.",
                                         "host.", "call.",  "torch.ops.",        "higher_order."};
    for (int i = 0; i < TW_COUNT_OF(OTHERS); i++)
        if (!strncmp(name, OTHERS[i], strlen(OTHERS[i]))) return false;
    return true;
}

/* A call that the operator's import rules have all passed over is one that they do not know. */
static bool is_known(const tw_rule_set *set, const char *name) {
    bool is_made = false, is_imported = false;
    for (int i = 0; i < set->rules.count; i++) {
        const tw_rule *rule = &set->rules.items[i];
        const bool imports =
            rule->in_dialect && !strcmp(rule->pass, "import") && rule->pattern.count == 1;
        if (matches(rule, name) && !imports) return true;
        is_imported |= matches(rule, name);
        is_made |= calls(rule->replacement.items, rule->replacement.count, name);
    }
    return (is_made && !is_imported) || tw_is_rowwise(set, name);
}

void tw_note_unknown_calls(const tw_rule_set *set, tw_rewriter *rewriter) {
    tw_arena *arena = &rewriter->graph->arena;
    tw_counts all = {0};
    TW_FOR_NODES (node, rewriter->graph) {
        if (node->foreign && node->foreign->call >= 0 && is_custom(node->foreign->name))
            tw_counts_add(arena, &all, node->foreign->name, 1);
    }
    for (int i = 0; i < all.count; i++)
        if (!is_known(set, all.items[i].name)) TW_PUSH(arena, rewriter->unknown, all.items[i]);
}
