/* What the parser and the printer of IR text agree on. Their functions are in the public header. */
#ifndef TW_IR_TEXT_H
#define TW_IR_TEXT_H

#include "ir/graph.h"
#include "tensorweld/graph.h"

/* Version 2 added guards. A graph without any is printed as version 1, which older readers take. */
enum { TW_IR_VERSION = 2 };

#endif
