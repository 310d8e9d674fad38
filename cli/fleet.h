#pragma once

#include "base/error.h"

/* Rewords the failure of a request for a route that only a fleet's hosts have. */
MUST_USE int fleet_explain(struct error *err);
