/* libFuzzer's entry, for the parser that TARGET names. */
#include <stdint.h>

#include "targets.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    TARGET((const char *)data, size);
    return 0;
}
