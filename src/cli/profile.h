/* The part of bench's output that --profile adds. */
#ifndef TW_CLI_PROFILE_H
#define TW_CLI_PROFILE_H

#include "cli/cli.h"

void print_limits(const tw_limits *limits, bool json);
void print_profile(const tw_profile *profile, bool json);

#endif
