/* The files of rules/, which the build embeds. */
#ifndef TW_PASSES_BUILTIN_RULES_H
#define TW_PASSES_BUILTIN_RULES_H

#include <stddef.h>

typedef struct tw_rule_file {
    const char *name;
    const unsigned char *text;
    size_t length;
} tw_rule_file;

/* Ends with a row of zeros. */
extern const tw_rule_file TW_BUILTIN_RULES[];

#endif
