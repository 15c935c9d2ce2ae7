#ifndef TW_PYTHON_TRANSPORT_H
#define TW_PYTHON_TRANSPORT_H

#include "host.h"

/* `object` has the methods of _distributed.Transport, and must outlive the engine. */
tw_transport python_transport(PyObject *object, int rank, int size);

#endif
