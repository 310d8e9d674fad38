/* Standing in for AgentArea's MCP Manager: the events that it listens to, the table that it
 * follows, and its routes for health, containers and Traefik. The routes are always there; the rest
 * needs REDIS_URL or DATABASE_URL. */
#pragma once

#include "base/error.h"

struct manager;

/* Needs the events and Postgres. It gives its first order from the loop. */
MUST_USE int agentarea_start(struct manager *manager, struct error *err);
void agentarea_stop(struct manager *manager);
