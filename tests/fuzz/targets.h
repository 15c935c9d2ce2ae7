/* The parsers that read users' files, each behind one function of bytes. libFuzzer drives them
 * through fuzzer.c, and a seeded test through test_parsers.c.
 *
 * Each returns whether the input was accepted, and aborts if a property fails: a refusal has a
 * message, and what is accepted is sound. */
#ifndef TW_TESTS_FUZZ_TARGETS_H
#define TW_TESTS_FUZZ_TARGETS_H

#include <stdbool.h>
#include <stddef.h>

bool try_ir(const char *data, size_t size);
bool try_rules(const char *data, size_t size);
bool try_device(const char *data, size_t size);

/* The input is a program's JSON, and on further lines the lists of its weights and constants, and
 * our metadata. */
bool try_pt2(const char *data, size_t size);
bool try_safetensors(const char *data, size_t size);

#endif
