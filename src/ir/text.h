/* What the parser and the printer of IR text agree on. Their functions are in the public header. */
#ifndef TW_IR_TEXT_H
#define TW_IR_TEXT_H

#include "ir/graph.h"
#include "tensorweld/graph.h"

enum { TW_IR_VERSION = 1 };

#endif
