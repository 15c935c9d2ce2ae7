/* What the model knows of a device, and the text that describes one. docs/estimates.md has the
 * format, and the meaning of each figure. In here, all are in bytes, operations and seconds. */
#ifndef TW_COST_DEVICE_H
#define TW_COST_DEVICE_H

#include "base/text.h"
#include "tensorweld/estimate.h"

enum { TW_DEVICE_VERSION = 1, TW_MAX_LINKS = 4, TW_MAX_DEVICE_NAME = 256 };

#define TW_DEVICE_ENDING ".device"

/* Of a product's factors. */
typedef enum tw_precision {
    TW_PRECISION_F32,
    TW_PRECISION_F16,
    TW_PRECISION_BF16,
    TW_PRECISION_INT8,
    TW_PRECISION_FP8,
    TW_PRECISION_FP4,
    TW_PRECISION_COUNT,
} tw_precision;

const char *tw_precision_name(tw_precision precision);

typedef enum tw_link_kind {
    TW_LINK_SWITCH, /* any peer can take all of a device's bandwidth */
    TW_LINK_MESH,   /* each peer has its own share of it */
    TW_LINK_SHARED, /* the ranks are parts of one device, and divide all that it has */
} tw_link_kind;

/* One layer of the topology. It joins groups of the layer before it. */
typedef struct tw_link {
    tw_link_kind kind;
    double devices; /* in one group of this layer; 0 for any number */
    double bandwidth, efficiency, latency, startup, rail_bytes;
    double large_bytes, large_bandwidth;
} tw_link;

struct tw_device {
    char name[TW_MAX_DEVICE_NAME];
    char engine[TW_MAX_DEVICE_NAME]; /* the serving software that is usual on it, or empty */
    double memory, bandwidth;
    double matrix_rates[TW_PRECISION_COUNT]; /* 0 for one that it lacks */
    double vector_rate, widening_rate;
    double matrix_efficiency, memory_efficiency, attention_efficiency, expert_efficiency;
    double cache_efficiency, rotated_speed, bf16_weight_share, unhidden_share;
    double half_rows, half_width;
    double launch, matrix_extra;
    double overlap;
    double fuses_experts; /* 0 or 1 */
    int link_count;
    tw_link links[TW_MAX_LINKS]; /* from the innermost */
};

/* With the defaults of all that a file may leave out. */
tw_device tw_blank_device(const char *name);

/* The device is named after the file, unless the text names it. */
bool tw_device_read(const char *text, size_t length, const char *file_name, tw_device *device,
                    tw_error *error);
void tw_device_write(tw_text *text, const tw_device *device);

/* False, and no error, if none has that name. */
bool tw_builtin_device(const char *name, tw_device *device, tw_error *error);

/* Adds the names, each followed by ", ". */
void tw_list_builtin_devices(tw_text *text);

/* Equal for devices that take the same time for everything, in any process. */
uint64_t tw_device_fingerprint(const tw_device *device);

#endif
