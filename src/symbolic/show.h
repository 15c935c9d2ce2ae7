/* Terms, in words. */
#ifndef TW_SYMBOLIC_SHOW_H
#define TW_SYMBOLIC_SHOW_H

#include "symbolic/term.h"

/* For a message, in the path's arena. What lies deep within it goes by its name. */
const char *tw_show_term(tw_path *path, tw_sym_term *term);

/* A polynomial, as Python and the rules both write it. `atom` spells its atoms. */
typedef const char *tw_atom_speller(void *context, tw_sym_term *atom);
const char *tw_spell_polynomial(tw_path *path, tw_sym_term *polynomial, tw_atom_speller *atom,
                                void *context);

#endif
