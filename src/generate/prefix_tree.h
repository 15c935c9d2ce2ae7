/* The prefixes that the KV cache holds, as a tree with a page's tokens in each node.
 *
 * Tokens are compared whole, so no two prefixes can be mistaken for each other. A node with fewer
 * tokens than a page is a leaf. The root's children stand for salts. */
#ifndef TW_GENERATE_PREFIX_TREE_H
#define TW_GENERATE_PREFIX_TREE_H

#include "generate/batch.h"

/* A node lasts while it has a page, a child or a holder. Zero-initialised, it is a root. */
typedef struct tw_prefix {
    struct tw_prefix *parent, *children, *next, **link;
    struct tw_page *pages[TW_PAGE_STORES]; /* any may have been taken, and few have a state */
    int holders, count;
    int32_t tokens[TW_PAGE_TOKENS];
} tw_prefix;

/* How many of the first `count` tokens are the node's. */
int tw_prefix_common(const tw_prefix *node, const int64_t *tokens, int64_t count);

/* The child that has most in common with the tokens, or NULL if none has anything. */
tw_prefix *tw_prefix_nearest(const tw_prefix *parent, const int64_t *tokens, int64_t count,
                             int *common);

/* The child with exactly these tokens, which is added if need be. NULL if memory ran out. */
tw_prefix *tw_prefix_child(tw_prefix *parent, const int64_t *tokens, int count);
tw_prefix *tw_prefix_of_salt(tw_prefix *root, const char *salt);

/* Frees the node if nothing keeps it, and then its ancestors likewise. */
void tw_prefix_prune(tw_prefix *node);

#endif
