#include "manager/modules.h"

#include "manager/agentarea/agentarea.h"
#include "manager/api/api.h"
#include "manager/audit/audit.h"
#include "manager/audit/egress.h"
#include "manager/audit/traces.h"
#include "manager/brokers/brokers.h"
#include "manager/confine.h"
#include "manager/core/metrics.h"
#include "manager/core/postgres.h"
#include "manager/core/store.h"
#include "manager/fleet/fleet.h"
#include "manager/image/image.h"
#include "manager/lifecycle/events.h"
#include "manager/lifecycle/exec.h"
#include "manager/lifecycle/instances.h"
#include "manager/package/package.h"
#include "manager/peers/fronts.h"
#include "manager/peers/holder.h"
#include "manager/routes/removal.h"
#include "manager/routes/routes.h"
#include "manager/sandbox/sandbox.h"
#include "manager/tenant/people.h"
#include "manager/tenant/provider.h"
#include "manager/tenant/secrets.h"
#include "manager/tenant/token.h"
#include "manager/tenant/workspace.h"
#include "manager/workers/assignment.h"

static int open_store(struct manager *manager, struct error *err)
{
    const struct store_config config = {
        .directory = manager->settings.state_dir,
        .temporary = manager->settings.temporary_state,
    };

    return store_open(manager->base, &config, &manager->store, err);
}

static void close_store(struct manager *manager)
{
    store_close(take_ptr(manager->store));
}

static int resume_removals(struct manager *manager, UNUSED struct error *err)
{
    removal_resume(manager);
    return 0;
}

static const struct module {
    int (*start)(struct manager *manager, struct error *err);
    void (*stop)(struct manager *manager);
} modules[] = {
    { confine_manager, NULL },
    { open_store, close_store },
    { metrics_start, metrics_stop },
    { sandbox_client_start, sandbox_client_stop },
    { holders_start, holders_stop },
    { fronts_start, fronts_stop },
    { api_start, api_stop },
    { workspace_start, workspace_stop },
    { people_start, people_stop },
    { token_start, token_stop },
    { provider_start, provider_stop },
    { postgres_start, postgres_stop },
    { secrets_start, secrets_stop },
    { events_start, events_stop },
    { audit_start, audit_stop },
    { traces_start, traces_stop },
    { image_start, image_stop },
    { package_start, package_stop },
    { workers_start, workers_stop },
    { egress_reports_start, egress_reports_stop },
    { brokers_start, brokers_stop },
    { exec_start, exec_stop },
    { agentarea_start, agentarea_stop },
    { routes_start, routes_stop },
    { fleet_start, fleet_stop },
    /* Last up and first down: as they go, they call back into most of the others. */
    { instance_start, instance_stop },
    { resume_removals, NULL },
    { fleet_begin_work, fleet_end_work },
};

int modules_start(struct manager *manager, struct error *err)
{
    while (manager->modules_started < ARRAY_LEN(modules))
        if (modules[manager->modules_started++].start(manager, err) < 0)
            return error_code(err);
    return 0;
}

void modules_stop(struct manager *manager)
{
    manager->leaving = true;
    while (manager->modules_started > 0) {
        const struct module *module = &modules[--manager->modules_started];

        /* Commits call back, so none may be under way for a module that has gone. */
        if (manager->store)
            store_flush(manager->store);
        if (module->stop)
            module->stop(manager);
    }
}
