#include "base/text.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

tw_text tw_text_over(char *buffer, size_t capacity) {
    buffer[0] = '\0';
    return (tw_text){.data = buffer, .capacity = capacity, .fixed = true};
}

/* How many of `wanted` further characters fit, after growing where that is allowed. */
static size_t make_room(tw_text *text, size_t wanted) {
    if (!text->fixed && text->length + wanted >= text->capacity) {
        size_t capacity = 2 * (text->length + wanted) + 256;
        char *data = text->failed ? NULL : realloc(text->data, capacity);
        if (!data) {
            text->failed = true;
            return 0;
        }
        data[text->length] = '\0';
        text->data = data;
        text->capacity = capacity;
    }
    size_t room = text->capacity - text->length - 1;
    return wanted < room ? wanted : room;
}

static void add_bytes(tw_text *text, const char *bytes, size_t count) {
    count = make_room(text, count);
    if (count == 0) return;
    memcpy(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = '\0';
}

void tw_text_add(tw_text *text, const char *string) {
    add_bytes(text, string, strlen(string));
}

void tw_text_vprintf(tw_text *text, const char *format, va_list arguments) {
    va_list measured;
    va_copy(measured, arguments);
    int wanted = vsnprintf(NULL, 0, format, measured);
    va_end(measured);
    size_t count = wanted > 0 ? make_room(text, (size_t)wanted) : 0;
    if (count == 0) return;
    vsnprintf(text->data + text->length, count + 1, format, arguments);
    text->length += count;
}

void tw_text_printf(tw_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tw_text_vprintf(text, format, arguments);
    va_end(arguments);
}

/* Switches this thread to a decimal point, and returns what leave_c_locale restores. */
static locale_t enter_c_locale(void) {
    return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

static void leave_c_locale(locale_t previous) {
    locale_t ours = uselocale(previous);
    if (ours != previous) freelocale(ours);
}

double tw_parse_float(const char *string, char **end) {
    locale_t previous = enter_c_locale();
    double value = strtod(string, end);
    leave_c_locale(previous);
    return value;
}

void tw_text_add_float(tw_text *text, double value) {
    if (!isfinite(value)) {
        tw_text_add(text, isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
        return;
    }
    char digits[32];
    locale_t previous = enter_c_locale();
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value) break;
    }
    leave_c_locale(previous);
    tw_text_add(text, digits);
    if (!strpbrk(digits, ".e")) tw_text_add(text, ".0");
}

void tw_text_add_rounded(tw_text *text, double value, int digits) {
    locale_t previous = enter_c_locale();
    tw_text_printf(text, "%.*g", digits, value);
    leave_c_locale(previous);
}

/* The bytes of the character that `string` starts with, or 0 if that is not UTF-8. */
static int utf8_length(const char *string) {
    const unsigned char *bytes = (const unsigned char *)string, lead = *bytes;
    if (lead < 0xc2 || lead > 0xf4) return lead < 0x80;
    /* The second byte's range excludes overlong forms, surrogates and what lies past U+10FFFF. */
    const int least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    const int most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    const int length = 2 + (lead >= 0xe0) + (lead >= 0xf0);
    if (bytes[1] < least || bytes[1] > most) return 0;
    for (int i = 2; i < length; i++)
        if ((bytes[i] & 0xc0) != 0x80) return 0;
    return length;
}

void tw_text_add_quoted(tw_text *text, const char *string) {
    tw_text_add(text, "\"");
    for (const char *at = string; *at;) {
        const int length = utf8_length(at);
        if (length == 0)
            tw_text_add(text, "\xef\xbf\xbd");
        else if (*at == '"' || *at == '\\')
            tw_text_printf(text, "\\%c", *at);
        else if ((unsigned char)*at < ' ' || *at == 0x7f)
            tw_text_printf(text, "\\u%04x", (unsigned)*at);
        else
            add_bytes(text, at, (size_t)length);
        at += length ? length : 1;
    }
    tw_text_add(text, "\"");
}

void tw_text_add_html(tw_text *text, const char *string, size_t most) {
    size_t characters = 0;
    for (const unsigned char *at = (const unsigned char *)string; *at; at++) {
        if ((*at & 0xc0) != 0x80 && characters++ == most) {
            tw_text_add(text, "&#8230;");
            return;
        }
        if (strchr("&<>\"'", *at))
            tw_text_printf(text, "&#%d;", *at);
        else if (*at < ' ' || *at == 0x7f)
            tw_text_add(text, "&#65533;");
        else
            add_bytes(text, (const char *)at, 1);
    }
}

char *tw_text_finish(tw_text *text, tw_error *error) {
    make_room(text, 0);
    if (!text->failed) return text->data;
    free(text->data);
    (void)tw_fail_memory(error);
    return NULL;
}

enum { LONGEST_COMPARED = 63 };

static size_t edit_distance(const char *a, const char *b) {
    size_t a_length = strnlen(a, LONGEST_COMPARED), b_length = strnlen(b, LONGEST_COMPARED);
    size_t row[LONGEST_COMPARED + 1] = {0};
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        size_t diagonal = row[0];
        row[0] = i;
        for (size_t j = 1; j <= b_length; j++) {
            size_t replace = diagonal + (a[i - 1] != b[j - 1]);
            size_t skip = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[b_length];
}

void tw_nearest_offer(tw_nearest *nearest, const char *candidate) {
    if (nearest->best && nearest->distance == 0) return;
    size_t distance = edit_distance(nearest->word, candidate);
    if (nearest->best && distance >= nearest->distance) return;
    nearest->best = candidate;
    nearest->distance = distance;
}

tw_phrase tw_suggest(const char *word, const char *best) {
    tw_phrase phrase = {""};
    if (best && edit_distance(word, best) <= (strnlen(word, LONGEST_COMPARED) + 2) / 3)
        snprintf(phrase.text, sizeof phrase.text, "; did you mean '%s'?", best);
    return phrase;
}
