#include "engine/program.h"
