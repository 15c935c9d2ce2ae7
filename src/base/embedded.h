/* Files of the source tree that the build embeds. */
#ifndef TW_BASE_EMBEDDED_H
#define TW_BASE_EMBEDDED_H

#include <stddef.h>

typedef struct tw_embedded_file {
    const char *name; /* its path in the tree */
    const unsigned char *text;
    size_t length;
} tw_embedded_file;

/* Those of rules/ and of devices/. Each table ends with a row of zeros. */
extern const tw_embedded_file TW_BUILTIN_RULES[], TW_BUILTIN_DEVICES[];

#endif
