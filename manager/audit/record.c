/* What a line says. */
#include "base/str.h"
#include "jsonrpc/emit.h"
#include "manager/audit/internal.h"
#include "manager/audit/traces.h"
#include "manager/instance/instance.h"
#include "manager/tenant/workspace.h"

#include <inttypes.h>

enum {
    MESSAGE_SHOWN_BYTES = 300
};

static void add_text(struct buf *line, const char *member, const char *text)
{
    if (str_empty(text))
        return;
    buf_add_str(line, member);
    buf_add_json(line, text, strlen(text));
}

static struct buf *open_line(struct manager *manager, const char *type, const char *workspace)
{
    if (manager->settings.audit == SETTINGS_AUDIT_OFF)
        return NULL;

    struct buf *line = audit_open_line(manager->audit, workspace);
    if (line) {
        add_text(line, ",\"type\":", type);
        add_text(line, ",\"workspace\":", workspace);
    }
    return line;
}

static void add_name(struct buf *line, const char *member, struct span name)
{
    if (!name.data)
        return;
    buf_add_str(line, member);
    buf_add_json(line, name.data, name.len);
}

static void add_json(struct buf *out, const struct instance *instance, struct span value,
                     bool quoted);

/* Tools often answer with JSON in a string, where a secret is escaped once more. */
static void mask_quoted_json(const struct instance *instance, struct buf *text)
{
    struct buf masked = { 0 };
    struct span document;

    if (!memchr(buf_str(text), '\\', text->len) ||
        scan_document(text->data, text->len, (unsigned)instance->manager->settings.max_json_depth,
                      &document) < 0)
        return;
    add_json(&masked, instance, document, true);
    buf_wipe(text);
    *text = masked;
}

/* A secret is looked for in what a string means, not in how it was escaped. */
static void add_masked(struct buf *out, const struct instance *instance, struct span scalar,
                       bool quoted)
{
    AUTO_BUF struct buf text = { 0 };
    bool is_string = scan_kind(scalar) == SCAN_STRING;
    char *space = buf_reserve(&text, scalar.len);
    ptrdiff_t len = space && is_string ? scan_string_copy(scalar, space, scalar.len) : -1;

    if (len >= 0)
        buf_commit(&text, (size_t)len);
    else
        buf_add(&text, scalar.data, scalar.len);
    instance_mask(instance, &text);
    if (len >= 0 && !quoted)
        mask_quoted_json(instance, &text);

    out->failed |= text.failed;
    if (!is_string && text.len == scalar.len &&
        memcmp(buf_str(&text), scalar.data, scalar.len) == 0)
        buf_add(out, scalar.data, scalar.len);
    else
        buf_add_json(out, buf_str(&text), text.len);
}

static void add_json(struct buf *out, const struct instance *instance, struct span value,
                     bool quoted)
{
    enum scan_kind kind = scan_kind(value);
    if (kind != SCAN_OBJECT && kind != SCAN_ARRAY) {
        add_masked(out, instance, value, quoted);
        return;
    }

    struct scan_cursor cursor = scan_enter(value);
    buf_add_char(out, value.data[0]);
    for (struct span key, member; scan_next(&cursor, &key, &member);) {
        emit_comma(out);
        if (key.data) {
            add_masked(out, instance, key, quoted);
            buf_add_char(out, ':');
        }
        add_json(out, instance, member, quoted);
    }
    buf_add_char(out, value.data[value.len - 1]);
}

/* A large value leaves only its size, which bounds the length of a line. */
static void add_value(struct buf *line, const struct instance *instance, const char *name,
                      const struct audit_value *value)
{
    AUTO_BUF struct buf text = { 0 };
    struct span json;

    if (value->bytes == 0)
        return;
    if (instance && value->text.len > 0 &&
        scan_document(value->text.data, value->text.len,
                      (unsigned)instance->manager->settings.max_json_depth, &json) == 0)
        add_json(&text, instance, json, false);
    if (text.len == 0 || text.len > AUDIT_VALUE_MAX_BYTES || text.failed)
        buf_addf(line, ",\"%s_bytes\":%" PRIu64, name, value->bytes);
    else
        buf_addf(line, ",\"%s\":%s", name, text.data);
}

/* It is cut only once its secrets are hidden. */
static void add_message(struct buf *line, const struct instance *instance, struct span message)
{
    AUTO_BUF struct buf text = { 0 };

    if (!instance || message.len == 0)
        return;
    buf_add(&text, message.data, message.len);
    instance_mask(instance, &text);
    mask_quoted_json(instance, &text);
    if (!text.failed)
        add_name(line,
                 ",\"message\":", (struct span){ text.data, MIN(text.len, MESSAGE_SHOWN_BYTES) });
}

static void count(struct workspace *workspace, const struct audit_call *call)
{
    bool failed = call->outcome == AUDIT_ERROR || call->outcome == AUDIT_FAILED;

    if (call->outcome == AUDIT_DENIED) {
        workspace_count(workspace, METRICS_POLICY_DENIALS, 1);
        return;
    }
    workspace_count(workspace, METRICS_CALLS, 1);
    metrics_observe(workspace->manager, METRICS_CALL_TIME, call->duration_us);
    workspace_count(workspace, METRICS_CALL_ERRORS, failed);
    if (call->subject) {
        struct instance *listed = call->subject->parent ?: call->subject;

        listed->tally.calls++;
        listed->tally.errors += failed;
        listed->tally.duration_us += call->duration_us;
    }
}

const char *audit_outcome_name(enum call_outcome outcome)
{
    static const char *const outcomes[] = {
        [AUDIT_OK] = "ok",         [AUDIT_ERROR] = "error",   [AUDIT_CANCELLED] = "cancelled",
        [AUDIT_FAILED] = "failed", [AUDIT_DENIED] = "denied", [AUDIT_UNKNOWN] = "unknown",
    };

    return outcomes[outcome];
}

void audit_call(struct manager *manager, struct workspace *workspace, const struct audit_call *call)
{
    if (workspace)
        count(workspace, call);
    if (workspace && call->trace)
        traces_add_call(workspace, call);

    struct buf *line = open_line(manager, "call", call->workspace);
    if (!line)
        return;
    add_text(line, ",\"instance\":", call->instance);
    add_text(line, ",\"token\":", call->token);
    add_text(line, ",\"token_id\":", call->token_id);
    add_text(line, ",\"user\":", call->user);
    add_name(line, ",\"method\":", call->method);
    add_name(line, ",\"tool\":", call->tool);
    add_value(line, call->subject, "arguments", &call->arguments);
    add_text(line, ",\"outcome\":", audit_outcome_name(call->outcome));
    buf_add_str(line, ",\"duration_us\":");
    buf_add_u64(line, call->duration_us);
    add_message(line, call->subject, call->message);
    add_value(line, call->subject, "result", &call->result);
    add_value(line, call->subject, "error", &call->error);
    audit_close_line(manager->audit);
}

void audit_change(struct manager *manager, const struct audit_change *change)
{
    struct buf *line = open_line(manager, "change", change->workspace);
    if (!line)
        return;

    add_text(line, ",\"instance\":", change->instance);
    add_text(line, ",\"token\":", change->token);
    add_text(line, ",\"token_id\":", change->token_id);
    add_text(line, ",\"user\":", change->user);
    add_text(line, ",\"action\":", change->action);
    add_text(line, ",\"object\":", change->object);
    if (change->revision)
        buf_addf(line, ",\"revision\":%" PRIu64, change->revision);
    add_text(line, ",\"outcome\":", change->failed ? "failed" : "ok");
    audit_close_line(manager->audit);
}

void audit_note_lost(struct manager *manager, const char *workspace, uint64_t calls)
{
    struct buf *line = open_line(manager, "lost", workspace);
    if (!line)
        return;

    buf_addf(line, ",\"records\":%" PRIu64, calls);
    audit_close_line(manager->audit);
}

void audit_connection(const struct instance *instance, const struct audit_connection *connection)
{
    struct manager *manager = instance->manager;
    struct buf *line = open_line(manager, "connection", instance->workspace->id);
    if (!line)
        return;

    add_text(line, ",\"instance\":", instance->id);
    add_text(line, ",\"user\":", instance_user(instance));
    add_text(line, ",\"host\":", connection->host);
    add_text(line, ",\"address\":", connection->address);
    if (connection->port)
        buf_addf(line, ",\"port\":%u", connection->port);
    add_text(line, ",\"outcome\":", connection->outcome);
    add_text(line, ",\"reason\":", connection->reason);
    if (connection->install)
        buf_add_str(line, ",\"install\":true");
    audit_close_line(manager->audit);
}

void audit_use(struct manager *manager, const struct audit_use *use)
{
    struct buf *line = open_line(manager, "secret", use->workspace);
    if (!line)
        return;

    add_text(line, ",\"instance\":", use->instance);
    add_text(line, ",\"user\":", use->user);
    add_text(line, ",\"secret\":", use->secret);
    add_text(line, ",\"host\":", use->host);
    buf_add_str(line, ",\"port\":");
    buf_add_u64(line, use->port);
    add_text(line, ",\"method\":", use->method);
    add_text(line, ",\"path\":", use->path);
    if (use->status) {
        buf_add_str(line, ",\"status\":");
        buf_add_u64(line, use->status);
    }
    add_text(line, ",\"outcome\":", !use->status ? "failed" : use->status < 400 ? "ok" : "error");
    audit_close_line(manager->audit);
}
