#include "base/formats.h"

#define FORMAT(id) (&TW_WEIGHT_FORMATS[TW_WEIGHT_##id])
#define OFFSETS .has_offsets = true
#define SCALES .has_offsets = false
#define MICROSCALES .is_microscaled = true

const tw_weight_format TW_WEIGHT_FORMATS[TW_WEIGHT_FORMAT_COUNT] = {
#define TW_WEIGHT_FORMAT(ID, name, linear, kind, operands, ...)                                    \
    {#name, .id = TW_WEIGHT_##ID, .quantiser = TW_QUANTISER_##kind, operands, __VA_ARGS__},
#include "base/formats.def"
};
