/* An order has its id's turn while it validates and stores, and for a deletion until the files are
 * gone. It gives the turn up to wait for an image or a server, so neither holds up a deletion. */
#include "base/log.h"
#include "base/random.h"
#include "base/str.h"
#include "manager/core/manager.h"
#include "manager/instance/failed_logs.h"
#include "manager/lifecycle/history.h"
#include "manager/lifecycle/lifecycle.h"
#include "manager/lifecycle/overrides.h"
#include "manager/lifecycle/record.h"
#include "manager/lifecycle/ticket.h"
#include "manager/tenant/workspace.h"

#include <inttypes.h>

/* AgentArea gives the deletion of a failed start 30 s. */
#define DATAPLANE_STOP_MS 10000

static void on_removed(void *userdata)
{
    struct ticket *ticket = userdata;

    ticket_answer(ticket, ticket->failure.code ? &ticket->failure : NULL);
}

static void on_stopped(void *userdata)
{
    struct ticket *ticket = userdata;
    struct instance *instance = ticket->instance;

    log_write(ticket->failure.code ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO, instance->workspace->id,
              instance->id, "deleted");
    /* AgentArea deletes what has failed, or has taken too long, before anyone can look. */
    if (ticket->failure.code ||
        (ticket->order.from_dataplane && (instance->error || !instance->has_run)))
        failed_logs_keep(instance);
    else
        failed_logs_supersede(instance);
    lifecycle_set_state(instance, INSTANCE_DELETED);
    lifecycle_destroy(instance);
    ticket_cancel_pulls(instance);
    record_purge(instance->workspace, instance->key, on_removed, ticket);
}

static void on_row_deleted(int result, const struct error *err, void *userdata)
{
    struct ticket *ticket = userdata;
    bool undoing = ticket->failure.code != 0;
    uint64_t timeout_ms = undoing ? 0 : ticket->manager->settings.shutdown_timeout_ms;

    if (ticket->order.from_dataplane)
        timeout_ms = MIN(timeout_ms, DATAPLANE_STOP_MS);
    if (result < 0)
        ticket_answer(ticket, undoing ? &ticket->failure : err);
    else
        lifecycle_stop(ticket->instance, timeout_ms, on_stopped, ticket);
}

static void delete_instance(struct ticket *ticket)
{
    struct error err;

    if (record_delete(ticket->instance, on_row_deleted, ticket, &err) < 0)
        on_row_deleted(error_code(&err), &err, ticket);
}

/* The first start has failed, and someone is there to be told: leave nothing behind. */
static void undo_creation(struct ticket *ticket)
{
    const struct instance *instance = ticket->instance;

    if (instance_is_stillborn(instance) && !instance->from_agentarea)
        delete_instance(ticket);
    else /* another order has taken it up meanwhile */
        ticket_answer(ticket, &ticket->failure);
}

static void on_ready(struct instance_waiter *waiter, const struct error *failure)
{
    struct ticket *ticket = CONTAINER_OF(waiter, struct ticket, waiter);

    if (!failure || ticket->change != ORDER_CREATED || !instance_is_stillborn(ticket->instance)) {
        ticket_answer(ticket, failure);
        return;
    }
    ticket->failure = *failure;
    ticket_take_turn(ticket, undo_creation);
}

static void await_start(struct ticket *ticket)
{
    struct error err;

    if (ticket->order.from_dataplane) {
        ticket_answer(ticket, NULL);
        return;
    }
    ticket_give_up_turn(ticket);
    ticket->waiter.ready = on_ready;
    int r = instance_wait(ticket->instance, &ticket->waiter, &err);
    if (r <= 0)
        on_ready(&ticket->waiter, r < 0 ? &err : NULL);
}

static void on_inserted(int result, const struct error *err, void *userdata)
{
    struct ticket *ticket = userdata;

    if (result >= 0) {
        ticket->stored = true;
        record_set_pending(ticket->manager, ticket->instance->key, false);
        await_start(ticket);
        return;
    }
    ticket->failure = *err;
    ticket->instance->stored = false;
    lifecycle_stop(ticket->instance, 0, on_stopped, ticket);
}

/* The launch goes first, and runs while the row is on its way to the disk. */
static void launch_new(struct ticket *ticket)
{
    struct error err;

    record_set_pending(ticket->manager, ticket->instance->key, true);
    lifecycle_start(ticket->instance);
    if (record_insert(ticket->instance, on_inserted, ticket, &err) < 0)
        on_inserted(error_code(&err), &err, ticket);
}

static bool moves(const struct ticket *ticket)
{
    return ticket->order.workspace_id &&
           !streq(ticket->order.workspace_id, ticket->instance->workspace->id);
}

static const char *name(const struct ticket *ticket)
{
    return ticket->amended && ticket->instance && !ticket->order.name ? ticket->instance->name
                                                                      : ticket->order.name;
}

static const char *service_name(const struct ticket *ticket)
{
    if (!str_empty(ticket->order.service_name))
        return ticket->order.service_name;
    return ticket->instance ? ticket->instance->service_name : ticket->order.id;
}

/* Returns the index in the instance's history of the revision that a rollback is to. */
static int find_revision(const struct ticket *ticket, struct history_entry *ret_entry,
                         struct error *err)
{
    const struct history *history = ticket->instance->history;
    uint64_t present = history_revision(history), wanted = ticket->order.revision ?: present - 1;

    for (size_t i = 0; history_get(history, i, ret_entry); i++)
        if (ret_entry->revision == wanted)
            return (int)i;
    if (wanted == 0)
        return error_say(err, EINVAL, "the instance has had no other revision");
    if (wanted == present)
        return error_say(err, EINVAL, "the instance is at revision %" PRIu64 " already", wanted);
    return error_say(err, EINVAL,
                     "revision %" PRIu64 " is not kept; `bulkhead history` lists the last %d",
                     wanted, HISTORY_REVISIONS);
}

static int pin_draft(struct ticket *ticket, struct error *err)
{
    struct instance_draft *draft = &ticket->draft;
    struct history_entry entry;

    if (!ticket->instance)
        return 0;
    if (ticket->order.kind != ORDER_ROLLBACK)
        return instance_draft_keep_pins(draft, ticket->instance) < 0 ? error_oom(err) : 0;
    if (find_revision(ticket, &entry, err) < 0)
        return error_code(err);
    if (str_set(&draft->image_pin, entry.image_pin) < 0 ||
        str_set(&draft->package_pin, entry.package_pin) < 0)
        return error_oom(err);
    return 0;
}

static int fill_draft(struct ticket *ticket, struct error *err)
{
    struct instance_draft *draft = &ticket->draft;
    int r = 0;

    /* Files belong to a workspace's uid, so they cannot move with the instance. */
    if (ticket->instance && !moves(ticket)) {
        draft->workspace = workspace_hold(ticket->instance->workspace);
        memcpy(draft->key, ticket->instance->key, sizeof draft->key);
    } else {
        r = ticket->order.workspace_id
                ? workspace_acquire(ticket->manager, ticket->order.workspace_id, &draft->workspace,
                                    err)
                : workspace_acquire_solitary(ticket->manager, order_solitary_seed(&ticket->order),
                                             &draft->workspace, err);
        random_hex(draft->key, INSTANCE_KEY_DIGITS);
    }
    if (r < 0)
        return r;

    draft->from_dataplane = ticket->order.from_dataplane;
    draft->name = strdup(name(ticket));
    draft->service_name = strdup(service_name(ticket));
    draft->spec = ticket->validation.spec;
    ticket->validation.spec = (struct spec){ 0 };
    draft->transport = draft->spec.transport;
    instance_draft_charge(draft);
    return draft->name && draft->service_name ? pin_draft(ticket, err) : error_oom(err);
}

static void confirm(struct ticket *ticket)
{
    ticket->instance->last_order = ticket->serial;
    if (ticket->order.from_agentarea)
        instance_claim_for_agentarea(ticket->instance);
    ticket_answer(ticket, NULL);
}

static void reject(struct ticket *ticket)
{
    AUTO_FREE char *faults = strv_join(&ticket->validation.faults.errors, "; ");

    if (ticket->made_instance) {
        lifecycle_set_state(ticket->instance, INSTANCE_DELETED);
        lifecycle_destroy(ticket->instance);
    }
    ticket->rejected = true;
    ticket_refuse(ticket, EINVAL, "%s", faults ?: "out of memory");
}

/* A person who applies a failed instance's spec again wants to see it tried. Reconciliation does
 * so on every round, and leaves the pace to the lifecycle. */
static bool retries_now(const struct ticket *ticket)
{
    return ticket->instance->state == INSTANCE_FAILED && !ticket->order.from_agentarea;
}

static void on_validated(void *userdata)
{
    struct ticket *ticket = userdata;

    ticket->validated = true;
    if (ticket->validation.faults.invalid)
        reject(ticket);
    else if (ticket->order.dry_run)
        ticket_answer(ticket, NULL);
    else if (ticket->manager->exiting)
        ticket_refuse(ticket, EAGAIN, INSTANCE_EXITING_TEXT);
    else if (ticket->made_instance)
        launch_new(ticket);
    else if (ticket->change == ORDER_UNCHANGED && !retries_now(ticket))
        confirm(ticket);
    else
        change_apply(ticket);
}

/* Takes the id, the name and the permit, so that no other order passes a limit along with this.
 * For an instance that exists, the draft alone does that: the validator looks at it. */
static int reserve(struct ticket *ticket, struct error *err)
{
    struct instance *instance;

    if (fill_draft(ticket, err) < 0)
        return error_code(err);
    if (ticket->instance)
        return 0;
    if (lifecycle_create(ticket->manager, ticket->order.id, NULL, &ticket->draft, &instance, err) <
        0)
        return error_code(err);
    if (spec_needs_sandbox(&instance->spec) && permit_take(instance, err) < 0) {
        lifecycle_destroy(instance);
        return error_code(err);
    }
    instance->from_agentarea = ticket->order.from_agentarea;
    ticket->instance = instance_ref(instance);
    ticket->made_instance = true;
    lifecycle_announce(instance);
    return 0;
}

static enum order_change compare(const struct ticket *ticket)
{
    const struct instance *old = ticket->instance;

    if (!old || moves(ticket) || ticket->order.kind == ORDER_CREATE)
        return ORDER_CREATED;
    if (ticket->order.kind != ORDER_ROLLBACK &&
        streq(old->spec.text, ticket->validation.spec.text) && streq(old->name, name(ticket)) &&
        streq(old->service_name, service_name(ticket)))
        return ORDER_UNCHANGED;
    return ORDER_UPDATED;
}

/* The spec is parsed once, by the validator, and passes to the draft and then to a new instance. */
static const struct spec *parsed_spec(const struct ticket *ticket)
{
    if (ticket->made_instance)
        return &ticket->instance->spec;
    return ticket->draft.name ? &ticket->draft.spec : &ticket->validation.spec;
}

static void validate(struct ticket *ticket)
{
    const struct instance *old = ticket->instance;
    const char *old_workspace = old && !old->workspace->solitary ? old->workspace->id : NULL;
    const struct validation_request request = {
        .id = ticket->order.id,
        .name = name(ticket),
        .service_name = ticket->order.service_name,
        .workspace_id = ticket->order.workspace_id ?: old_workspace,
        .spec = ticket->amended ?: ticket->order.spec,
        .grants = ticket->order.grants,
        .needs_workspace = ticket->order.needs_workspace,
        .replaces = old,
        .dry_run = ticket->order.dry_run,
    };
    struct error err;

    validation_begin(ticket->manager, &request, &ticket->validation);
    ticket->change = compare(ticket);
    if ((ticket->order.confined &&
         validation_check_confined(&request, &ticket->validation.spec, &err) < 0) ||
        (!ticket->order.dry_run && !ticket->validation.faults.invalid && reserve(ticket, &err) < 0))
        ticket_answer(ticket, &err);
    /* The data plane names no secret, and its users see a failed pull but not a refusal. */
    else if (ticket->order.from_dataplane ||
             validation_finish(ticket->manager, &request, parsed_spec(ticket), &ticket->validation,
                               on_validated, ticket))
        on_validated(ticket);
}

/* Whether a creation or a change may have the id of the instance that exists. */
static bool may_replace(const struct ticket *ticket)
{
    if (ticket->order.from_dataplane != ticket->instance->from_dataplane)
        return false;
    if (moves(ticket))
        return ticket->instance->workspace->solitary && ticket->order.may_adopt;
    return ticket->order.kind != ORDER_CREATE ||
           (instance_is_stillborn(ticket->instance) && !ticket->order.from_agentarea);
}

static void define(struct ticket *ticket)
{
    const struct order *order = &ticket->order;

    if (order->kind == ORDER_AMEND && ticket->instance->from_dataplane) {
        ticket_refuse(ticket, EBUSY,
                      "AgentArea's data plane made this instance; change it in AgentArea");
        return;
    }
    if (ticket->instance && !may_replace(ticket)) {
        ticket_refuse(ticket, EEXIST,
                      "an instance with the id %s exists; delete it, or choose another id",
                      order->id);
        return;
    }
    if (order->kind == ORDER_AMEND) {
        cJSON_Delete(ticket->amended);
        ticket->amended = overrides_apply(order->spec, &ticket->instance->spec);
        if (!ticket->amended) {
            ticket_refuse(ticket, ENOMEM, "out of memory");
            return;
        }
    }
    validate(ticket);
}

/* AgentArea's two ways in do not see each other's instances. */
static bool is_foreign(const struct ticket *ticket)
{
    return ticket->instance->from_dataplane ? ticket->order.from_agentarea
                                            : ticket->order.from_dataplane;
}

static void roll_back(struct ticket *ticket)
{
    struct history_entry entry;
    struct error err;
    int index = find_revision(ticket, &entry, &err);

    cJSON_Delete(take_ptr(ticket->amended));
    if (index < 0 || history_get_spec(ticket->instance, (size_t)index, &ticket->amended, &err) < 0)
        ticket_answer(ticket, &err);
    else
        validate(ticket);
}

void order_run(struct ticket *ticket)
{
    enum order_kind kind = ticket->order.kind;

    ticket->instance = instance_ref(instance_find(ticket->manager, ticket->order.id));
    if (ticket->manager->exiting) {
        ticket_refuse(ticket, EAGAIN, INSTANCE_EXITING_TEXT);
    } else if (kind == ORDER_CREATE || kind == ORDER_APPLY ||
               (kind == ORDER_AMEND && ticket->instance)) {
        define(ticket);
    } else if (!ticket->instance || moves(ticket) || is_foreign(ticket)) {
        /* The id may have passed to another workspace since the caller's right was checked. */
        ticket_refuse(ticket, ENOENT, "no instance has the id \"%.128s\"", ticket->order.id);
    } else if (kind == ORDER_DELETE) {
        delete_instance(ticket);
    } else if (kind == ORDER_ROLLBACK) {
        roll_back(ticket);
    } else if (kind == ORDER_REFRESH || kind == ORDER_CHECK) {
        change_refresh(ticket);
    } else if (kind == ORDER_STOP) {
        service_stop(ticket);
    } else if (kind == ORDER_START || ticket->instance->stopped) {
        service_start(ticket);
    } else {
        change_restart(ticket);
    }
}
