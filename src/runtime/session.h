#include "runtime/collective_run.h"
#define tw_meetings tw_collective_groups
#define tw_find_meetings tw_find_collective_groups
#define tw_session tw_collective_run
#define tw_session_begin tw_collective_run_begin
#define tw_session_end tw_collective_run_end
