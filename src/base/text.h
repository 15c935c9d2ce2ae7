/* Building and comparing strings. Numbers are read and written the same in every locale. */
#ifndef TW_BASE_TEXT_H
#define TW_BASE_TEXT_H

#include <stdarg.h>
#include <stddef.h>

#include "base/error.h"

/* Zero-initialised, it grows on the heap. A failed allocation sticks until tw_text_finish. */
typedef struct tw_text {
    char *data;
    size_t length, capacity;
    bool fixed, failed;
} tw_text;

/* Text in the caller's buffer, cut short where it does not fit. */
tw_text tw_text_over(char *buffer, size_t capacity);

void tw_text_add(tw_text *text, const char *string);
void tw_text_printf(tw_text *text, const char *format, ...) TW_PRINTF(2);
void tw_text_vprintf(tw_text *text, const char *format, va_list arguments);

/* The shortest spelling that reads back as `value`, and never as an integer. */
void tw_text_add_float(tw_text *text, double value);

/* With at most that many significant digits. */
void tw_text_add_rounded(tw_text *text, double value, int digits);

/* In quotes, with JSON's escapes. A byte that is not UTF-8 becomes U+FFFD. */
void tw_text_add_quoted(tw_text *text, const char *string);

/* With HTML's escapes, and cut short after `most` characters. */
void tw_text_add_html(tw_text *text, const char *string, size_t most);

/* Hands over a heap text, for the caller to free; NULL if memory ran out. */
char *tw_text_finish(tw_text *text, tw_error *error);

double tw_parse_float(const char *string, char **end);

/* A few words for a message, returned by value. */
typedef struct tw_phrase {
    char text[200];
} tw_phrase;

/* Finds the candidate that a mistyped word is closest to. Start with {.word = ...}. */
typedef struct tw_nearest {
    const char *word;
    const char *best;
    size_t distance;
} tw_nearest;

void tw_nearest_offer(tw_nearest *nearest, const char *candidate);

/* A message's last words, "; did you mean 'best'?". They are empty unless `best` is a near spelling
 * of `word`: about a third of its letters may differ. */
tw_phrase tw_suggest(const char *word, const char *best);

#endif
