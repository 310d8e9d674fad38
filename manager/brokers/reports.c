/* A broker parses its tenant's bytes, so what it says counts only for that tenant, and is read only
 * within a share of the loop's time. A workspace has one share, with its people's brokers. */
#include "manager/brokers/internal.h"

#include "base/fd.h"
#include "base/loop.h"
#include "base/msg.h"
#include "base/str.h"
#include "broker/protocol.h"
#include "manager/audit/audit.h"
#include "manager/instance/copy.h"
#include "manager/tenant/workspace.h"

enum {
    LOOP_PARTS = 4
};

struct report_reader {
    LIST_ENTRY(report_reader) link;
    struct manager *manager;
    uint32_t slot, owner_slot;
    char *user; /* of a copy, whose last reports come after it has gone */
    int fd;
    struct event *readable, *rested;
};

static void reader_free(struct report_reader *reader)
{
    event_drop(&reader->readable);
    event_drop(&reader->rested);
    fd_close(&reader->fd);
    LIST_REMOVE(reader, link);
    free(reader->user);
    free(reader);
}

static const char *get_text(struct msg *m)
{
    const char *text = msg_get_str(m);

    m->bad |= strlen(text) > BROKER_TEXT_MAX;
    return text;
}

static void take_use(const struct report_reader *reader, struct msg *m,
                     const struct workspace *workspace, const char *id,
                     const struct instance *instance)
{
    struct audit_use use = { .workspace = workspace->id, .instance = id, .user = reader->user };
    AUTO_BUF struct buf path = { 0 };

    use.secret = get_text(m);
    use.host = get_text(m);
    use.port = (uint16_t)msg_get_u32(m);
    use.method = get_text(m);
    buf_add_str(&path, get_text(m));
    use.status = (uint16_t)msg_get_u32(m);
    if (m->bad)
        return;

    /* Some APIs take another secret there. Without the instance there is no telling. And what a
     * person asks for is theirs. */
    if (instance && !instance->parent) {
        instance_mask(instance, &path);
        use.path = buf_str(&path);
    }
    audit_use(workspace->manager, &use);
}

static void take_remark(struct msg *m, struct instance *instance)
{
    const char *text = get_text(m);
    AUTO_BUF struct buf line = { 0 };

    buf_add_printable(&line, text, strlen(text));
    if (instance && !m->bad)
        instance_logf(instance, "bulkhead: broker: %s", buf_str(&line));
}

static void take_entry(const struct report_reader *reader, struct msg *m,
                       struct workspace *workspace)
{
    const uint32_t kind = msg_get_u32(m);
    struct instance *instance = instance_find_key(workspace->manager, get_text(m));
    const char *id = get_text(m);

    if (instance &&
        (instance->workspace != workspace || instance_home(instance)->slot != reader->slot))
        instance = NULL;
    if (kind == BROKER_USE)
        take_use(reader, m, workspace, instance ? instance->id : id, instance);
    else if (kind == BROKER_REMARK)
        take_remark(m, instance);
    else if (kind == BROKER_LOST)
        audit_note_lost(workspace->manager, workspace->id, msg_get_u64(m));
    else
        m->bad = true;
}

static void on_rested(UNUSED int fd, UNUSED short what, void *userdata)
{
    struct report_reader *reader = userdata;

    if (event_add(reader->readable, NULL) < 0)
        reader_free(reader);
}

/* Returns how long its brokers must wait, now that one has been read since `began_us`. */
static uint64_t pay_for_reading(struct workspace *workspace, uint64_t began_us)
{
    const uint64_t now_us = clock_now_us();

    workspace->broker_pace_us =
        MAX(workspace->broker_pace_us, began_us) + LOOP_PARTS * (now_us - began_us);
    return (workspace->broker_pace_us - now_us) / 1000;
}

static void on_readable(int fd, UNUSED short what, void *userdata)
{
    struct report_reader *reader = userdata;
    struct workspace *workspace = workspace_find_slot(reader->manager, reader->owner_slot);
    const uint64_t began_us = clock_now_us();
    AUTO_MSG struct msg m = { 0 };

    const int r = msg_recv(fd, &m);
    while (r > 0 && workspace && !m.bad && m.read_pos < m.body.len)
        take_entry(reader, &m, workspace);

    const uint64_t rest_ms = 1 + (workspace ? pay_for_reading(workspace, began_us) : 0);
    if (r == 0 || timer_set(&reader->rested, reader->manager->base, rest_ms, on_rested, reader) < 0)
        reader_free(reader);
}

static const char *find_user(struct manager *manager, uint32_t home_slot)
{
    for (const struct instance *copy = NULL; (copy = copy_next(manager, NULL, copy));)
        if (instance_home(copy)->slot == home_slot)
            return instance_user(copy);
    return NULL;
}

void reports_follow(struct manager *manager, uint32_t slot, uint32_t owner_slot, int fd)
{
    struct report_reader *reader = malloc(sizeof *reader);

    if (!reader) {
        fd_close(&fd);
        return;
    }
    *reader = (struct report_reader){
        .manager = manager, .slot = slot, .owner_slot = owner_slot, .fd = fd
    };
    LIST_INSERT_HEAD(&manager->brokers->readers, reader, link);
    if (fd_set_nonblock(fd, true) < 0 ||
        (slot != owner_slot && str_set(&reader->user, find_user(manager, slot)) < 0) ||
        !(reader->readable = event_new(manager->base, fd, EV_READ, on_readable, reader)) ||
        event_add(reader->readable, NULL) < 0)
        reader_free(reader);
}

void reports_stop(struct brokers *brokers)
{
    for (struct report_reader *reader = LIST_FIRST(&brokers->readers), *next; reader;
         reader = next) {
        next = LIST_NEXT(reader, link);
        reader_free(reader);
    }
}
