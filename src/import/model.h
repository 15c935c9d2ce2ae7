/* A graph with what its file says about it: weights and names. */
#ifndef TW_IMPORT_MODEL_H
#define TW_IMPORT_MODEL_H

#include "ir/graph.h"
#include "tensorweld/model.h"

typedef struct tw_model_input {
    const char *name; /* as the file spells it; the graph's own must be a token of IR text */
    bool is_held;
    tw_tensor tensor;
} tw_model_input;

/* What `tensorweld export` adds to an archive. */
typedef struct tw_decoder_facts {
    bool is_decoder;
    bool exact_capacity;     /* a step's capacity must be the length that it ends at */
    int64_t cache_window;    /* a sliding window that the graph's masks lack; 0 if none */
    int64_t max_length;      /* 0 if it is unknown */
    int64_t recompute_after; /* the length beyond which the whole cache changes; 0 if none */
    TW_VECTOR(int64_t) stop_tokens;
} tw_decoder_facts;

/* The graph's arena holds all but the archive. */
struct tw_model {
    tw_graph *graph;
    const char *path;
    struct tw_archive *archive; /* NULL for IR text */
    TW_VECTOR(tw_model_input) inputs;
    TW_VECTOR(const char *) output_names;
    tw_decoder_facts decoder;
};

#endif
