/* How functions fail. The library never exits, aborts or prints because of its input. */
#ifndef TENSORWELD_STATUS_H
#define TENSORWELD_STATUS_H

#define TW_API __attribute__((visibility("default")))

typedef enum tw_status {
    TW_OK,
    TW_ERROR_INPUT,       /* malformed text, or tensors that do not fit the graph */
    TW_ERROR_OPTION,      /* an unknown option, or a bad value for one */
    TW_ERROR_INDEX,       /* an index tensor points outside its target */
    TW_ERROR_UNSUPPORTED, /* well formed, but this build or processor cannot do it */
    TW_ERROR_MEMORY,
    TW_ERROR_HOST,        /* the host's callback failed */
    TW_ERROR_RANK,        /* another rank failed, is gone or late, or has other work */
    TW_ERROR_INTERRUPTED, /* the host asked to stop */
} tw_status;

/* Every function that can fail takes one of these, which must not be NULL, and resets it first. */
typedef struct tw_error {
    tw_status status;
    char message[1024];
} tw_error;

#endif
