#include "generate/prefix_tree.h"

#include <stdlib.h>

_Static_assert((long)TW_MAX_SALT_BYTES <= TW_PAGE_TOKENS, "a node holds a salt");

int tw_prefix_common(const tw_prefix *node, const int64_t *tokens, int64_t count) {
    int common = 0;
    while (common < node->count && common < count && node->tokens[common] == tokens[common])
        common++;
    return common;
}

tw_prefix *tw_prefix_nearest(const tw_prefix *parent, const int64_t *tokens, int64_t count,
                             int *common) {
    tw_prefix *best = NULL;
    *common = 0;
    for (tw_prefix *child = parent->children; child && *common < TW_PAGE_TOKENS;
         child = child->next) {
        const int own = tw_prefix_common(child, tokens, count);
        if (own <= *common) continue;
        *common = own;
        best = child;
    }
    return best;
}

tw_prefix *tw_prefix_child(tw_prefix *parent, const int64_t *tokens, int count) {
    for (tw_prefix *child = parent->children; child; child = child->next)
        if (child->count == count && tw_prefix_common(child, tokens, count) == count) return child;
    tw_prefix *child = malloc(sizeof *child);
    if (!child) return NULL;
    *child = (tw_prefix){parent, .next = parent->children, &parent->children, .count = count};
    for (int i = 0; i < count; i++)
        child->tokens[i] = (int32_t)tokens[i];
    if (child->next) child->next->link = &child->next;
    return parent->children = child;
}

tw_prefix *tw_prefix_of_salt(tw_prefix *root, const char *salt) {
    int64_t bytes[TW_MAX_SALT_BYTES] = {0};
    int count = 0;
    for (; count < TW_MAX_SALT_BYTES && salt[count]; count++)
        bytes[count] = (unsigned char)salt[count];
    return tw_prefix_child(root, bytes, count);
}

static bool is_kept(const tw_prefix *node) {
    for (int group = 0; group < TW_PAGE_STORES; group++)
        if (node->pages[group]) return true;
    return !node->parent || node->children || node->holders > 0;
}

void tw_prefix_prune(tw_prefix *node) {
    while (!is_kept(node)) {
        tw_prefix *parent = node->parent;
        *node->link = node->next;
        if (node->next) node->next->link = node->link;
        free(node);
        node = parent;
    }
}
