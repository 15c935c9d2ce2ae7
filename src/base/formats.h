/* The formats of quantised tensors, made from formats.def. An element is a *code*, and stands for
 * (level - offset) * scale. A *group* is a run along the depth, K, that shares one scale.
 *
 * Codes of 5 or 6 bits follow each other along K, lowest bit first, and are stored plus half their
 * range. */
#ifndef TW_BASE_FORMATS_H
#define TW_BASE_FORMATS_H

#include "base/dtype.h"
#include "base/interval.h"

/* How a quantiser comes by its scales. */
typedef enum tw_quantiser_kind {
    TW_QUANTISER_NONE,
    TW_QUANTISER_STATIC,      /* they are given */
    TW_QUANTISER_SYMMETRIC,   /* from the greatest magnitude */
    TW_QUANTISER_ASYMMETRIC,  /* with offsets, from the range */
    TW_QUANTISER_MICROSCALED, /* powers of two, as OCP MX says */
    TW_QUANTISER_FITTED,      /* searched for, to keep each group's squared error small */
} tw_quantiser_kind;

typedef enum tw_weight_format_id {
#define TW_WEIGHT_FORMAT(id, ...) TW_WEIGHT_##id,
#include "base/formats.def"
    TW_WEIGHT_FORMAT_COUNT
} tw_weight_format_id;

typedef struct tw_weight_format {
    const char *name;
    /* The format of the quantised activations that it multiplies, if any. All multiply floats. */
    const struct tw_weight_format *activations;
    tw_weight_format_id id;
    tw_quantiser_kind quantiser;
    int bits;               /* of a code: 4, 5, 6 or 8 */
    tw_dtype dtype;         /* that holds codes: u8 below 8 bits; f8e4m3 stands for f8e5m2 too */
    float levels[16];       /* of the codes of 4 bits; a code of 8 is a number of `dtype` */
    int group_size;         /* by default; 0 is one scale for each column */
    tw_dtype scale_dtype;   /* that the quantise pass gives to groups; u8 holds E8M0 exponents */
    bool high_nibble_first; /* whether the even element is in the high half of its byte */
    bool has_offsets, is_microscaled; /* see `operands` in formats.def */
} tw_weight_format;

extern const tw_weight_format TW_WEIGHT_FORMATS[TW_WEIGHT_FORMAT_COUNT];

/* The fewest codes that fill whole bytes. A row has a multiple of it. */
static inline int tw_code_unit(const tw_weight_format *format) {
    return 8 / (format->bits & -format->bits);
}

static inline int64_t tw_bytes_of_codes(const tw_weight_format *format, int64_t codes) {
    return codes * format->bits / 8;
}

static inline int64_t tw_codes_in_bytes(const tw_weight_format *format, int64_t bytes) {
    return bytes * 8 / format->bits;
}

/* The schemes that rotate. A block fits a head of attention, so that ranks can split the heads, and
 * larger ones are no more accurate. A weight's scales are bf16, which has the range for any. */
enum { TW_ROTATION = 64 };

/* Quantisers leave headroom in groups of whole spans. See kernels/headroom.h. */
enum { TW_SPAN = 16 };

static inline int64_t tw_rotation_for(int64_t depth) {
    return tw_gcd(depth, TW_ROTATION);
}

/* The most whole blocks that divide the depth, within `most` elements. */
static inline int64_t tw_group_within(int64_t most, int64_t depth) {
    int64_t group = most;
    while (depth % group != 0)
        group -= tw_rotation_for(depth);
    return group < 16 ? depth : group; /* scaling so often would take longer than the products */
}

/* Of both sides. Scaling after each block takes a sixth of a product's time, so groups have up to
 * three. Below 8 bits that also leaves more of the budget for the codes. Short rows of bytes gain
 * too little by it, and ranks could not split them. */
static inline int64_t tw_rotated_group(int bits, int64_t depth) {
    return tw_group_within(bits < 8 || depth >= 8L * TW_ROTATION ? 3 * TW_ROTATION : TW_ROTATION,
                           depth);
}

#endif
