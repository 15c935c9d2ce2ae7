/* The numbers of a file of KEY = VALUE, such as a device's. */
#ifndef TW_COST_FIGURES_H
#define TW_COST_FIGURES_H

#include "base/text.h"
#include "ir/lexer.h"

/* Within these, no time overflows. */
#define TW_LEAST_FIGURE 1e-9
#define TW_MOST_FIGURE 1e9

typedef enum tw_figure_domain {
    TW_FIGURE_POSITIVE,
    TW_FIGURE_NOT_NEGATIVE,
    TW_FIGURE_EFFICIENCY,
    TW_FIGURE_SHARE,
    TW_FIGURE_GROUP_SIZE,
    TW_FIGURE_COUNT,
    TW_FIGURE_SWITCH,
} tw_figure_domain;

/* A double of some struct, whose name ends with its unit. A table ends with a row of zeros. */
typedef struct tw_figure {
    const char *name;
    size_t offset;
    double unit;
    tw_figure_domain domain;
} tw_figure;

static inline double *tw_figure_in(const void *owner, const tw_figure *figure) {
    return (double *)((char *)owner + figure->offset);
}

/* Reads "NAME =", for a name that is not among those `given` so far. */
const char *tw_read_key(tw_lexer *lexer, tw_table *given, const char *expected);

/* Reads the value of the key at `at`. `nearest` has it, and has been offered the keys that are no
 * numbers. */
void tw_read_figure(tw_lexer *lexer, tw_token at, tw_nearest *nearest, const tw_figure *figures,
                    void *owner);

/* A string of 1 to `most` bytes. */
const char *tw_read_quoted(tw_lexer *lexer, const char *what, int most);

typedef struct tw_stem {
    char text[256];
} tw_stem;

/* A file's name, without its folder and its ending. */
tw_stem tw_stem_of(const char *path);

#endif
