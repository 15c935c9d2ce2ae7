/* A plan, as its search leaves it for printing. */
#ifndef TW_DEPLOY_PLAN_H
#define TW_DEPLOY_PLAN_H

#include "base/arena.h"
#include "base/text.h"
#include "tensorweld/deploy.h"

typedef TW_VECTOR(tw_serving *) tw_servings;

struct tw_plan {
    tw_arena arena;
    double ttft_ms, tpot_ms;
    int most_devices;
    tw_servings tried;    /* which it owns */
    tw_servings choices;  /* as tw_plan_choice gives them */
    tw_servings frontier; /* within the limit on ttft: from the least tpot, each with more tokens */
    const char *why_none; /* or NULL */
};

enum { TW_SHOWN_CHOICES = 8 };

bool tw_meets_goal(const tw_plan *plan, const tw_serving *serving);

/* Such as "h200, fp8, tp 4, ep 4". */
void tw_write_split(tw_text *text, const tw_serving *serving);

#endif
