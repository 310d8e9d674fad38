/* The front's side of /mcp (http/hub.h).
 *
 * A hub holds no token. The front remembers the credential with which its principal last came, and
 * lends that to the hub's own requests: only for instances' URLs, only while it is still valid, and
 * only while the principal is here or has just been. */
#include "front/state.h"

#include "base/fd.h"
#include "base/str.h"

#include <sys/socket.h>

enum {
    LEND_FOR_MS = 60000
};

void hub_caller_done(struct hub_caller *hub)
{
    if (hub->name)
        LIST_REMOVE(hub, link);
    credential_release(hub->credential);
    tenant_release(hub->home);
}

static bool remember(struct connection *c, struct tenant *tenant)
{
    struct hub_caller *hub = &tenant->hub;
    struct credential *credential = c->progress.credential;
    enum api_access role;

    if (!hub->name)
        LIST_INSERT_HEAD(&c->front->hubs, hub, link);
    hub->name = c->local ? "local" : "anonymous";
    hub->seen_ms = clock_now_ms();
    if (hub->credential != credential) {
        /* A refreshed JWT may name other groups. */
        hub->told = hub->told && hub->credential && credential &&
                    strv_equal(&hub->credential->principal.groups, &credential->principal.groups) &&
                    streq(hub->credential->principal.user, credential->principal.user);
        credential_release(hub->credential);
        hub->credential = credential_hold(credential);
    }
    if (c->progress.charged || c->request.caller.access == API_ADMIN || (hub->told && hub->home))
        return true;
    tenant_release(hub->home);
    return (hub->home = credential_find_home(c->front, credential, &role));
}

struct tenant *hubs_admit(struct connection *c)
{
    AUTO_FREE char *id = str_format(HUB_MARK "%s", c->request.caller.id);
    CLEANUP(tenant_releasep) struct tenant *tenant = id ? tenant_acquire(c->front, id) : NULL;

    if (!tenant || !remember(c, tenant)) {
        reply_error(c, 503, "out_of_memory", "there is no memory for the request");
        return NULL;
    }
    return !tenant->hub.home || caps_charge(c, tenant->hub.home) ? take_ptr(tenant) : NULL;
}

const struct hub_caller *hubs_find_lender(const struct connection *c)
{
    const struct hub_caller *hub = &c->hub->hub;

    return hub->name && clock_now_ms() < hub->seen_ms + LEND_FOR_MS ? hub : NULL;
}

struct roll {
    const struct hub_caller *hub;
    struct msg *m;
    struct buf tools;
    size_t count;
};

static void name_member(const char *id, void *value, void *arg)
{
    const struct target *target = value;
    struct roll *roll = arg;

    buf_reset(&roll->tools);
    if (roll->count > HUB_MEMBERS_MAX || target->stillborn || *target->refusal ||
        !directory_may_call(roll->hub->credential, target, &roll->tools))
        return;

    char digest[TOKEN_HASH_LENGTH + 1] = "";
    if (roll->count == 0 && roll->hub->given_ms)
        buf_add(&roll->tools, &roll->hub->given_ms, sizeof roll->hub->given_ms);
    if (roll->tools.len > 0)
        token_hash(roll->tools.data, roll->tools.len, digest);
    msg_put_str(roll->m, id);
    msg_put_str(roll->m, target->slug);
    msg_put_str(roll->m, target->tenant->id);
    msg_put_str(roll->m, digest);
    roll->count++;
}

void hubs_attend(struct upstream *upstream)
{
    struct hub_caller *hub = upstream && upstream->tenant ? &upstream->tenant->hub : NULL;

    if (!hub || !hub->name)
        return;
    hub->seen_ms = clock_now_ms();
    if (hub->told || !upstream->trunk)
        return;

    struct roll roll = { hub, trunk_begin(upstream->trunk, HUB_MEMBERS) };
    map_each(&upstream->front->directory.targets, name_member, &roll);
    trunk_end(upstream->trunk);
    buf_done(&roll.tools);
    hub->told = true;
}

void hubs_note_given(struct front *front, const char *user, uint64_t when_ms)
{
    struct hub_caller *hub;

    LIST_FOREACH(hub, &front->hubs, link) {
        if (hub->credential && streq(hub->credential->principal.user, user)) {
            hub->given_ms = when_ms;
            hub->told = false;
        }
    }
}

void hubs_note_change(struct front *front, const struct target *target)
{
    struct hub_caller *hub;

    LIST_FOREACH(hub, &front->hubs, link)
        hub->told = hub->told && target && !directory_may_call(hub->credential, target, NULL);
}

/* The front makes the pair, so that the hub never holds the front's end, and cannot make it block.
 */
bool hubs_receive(void *arg, struct msg *m)
{
    struct upstream *upstream = arg;
    struct tenant *tenant = upstream->tenant;
    int pair[2] = { -1, -1 };

    if (m->type != HUB_DIAL)
        return upstream_receive(upstream, m);

    bool made = tenant->hub.connections < HUB_CONNECTIONS_MAX &&
                !trunk_is_congested(upstream->trunk) &&
                socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0;
    struct msg *answer = trunk_begin(upstream->trunk, HUB_SOCKET);
    msg_put_u32(answer, made);
    if (made)
        msg_put_fd(answer, pair[0]);
    trunk_end(upstream->trunk);
    if (made)
        server_adopt(upstream->front, pair[1], false, tenant);
    return msg_end(m) == 0;
}
