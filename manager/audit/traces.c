#include "manager/audit/traces.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/rate.h"
#include "base/str.h"
#include "http/url.h"
#include "manager/audit/otlp.h"
#include "manager/core/manager.h"
#include "manager/core/thread.h"
#include "manager/core/web.h"
#include "manager/tenant/workspace.h"

enum {
    SEND_EVERY_MS = 1000,
    TIMEOUT_MS = 10000,
    LAST_WORDS_MS = 500,
    QUEUE_MAX_BYTES = 3 * MIB, /* collectors take 4 */
    /* Of one workspace: 1,000 calls a second, and a burst of 2,000. */
    CALL_COST_US = 1000,
    BURST_US = 2000000,
};

struct traces {
    struct manager *manager;
    struct trace_sampling sampling;
    struct buf resource, spans;
    uint64_t calls; /* in `spans` */
    struct event *timer;
    struct thread *thread;
    atomic_bool stopping;
    bool sending, failing;

    /* The thread's, while it is sending. */
    struct thread_job job;
    struct web_client client;
    struct curl_slist *headers;
    struct buf request;
    uint64_t calls_sent;
    CURLcode result;
};

static void run(UNUSED struct thread_job *job, void *userdata)
{
    struct traces *t = userdata;

    t->client.why[0] = '\0';
    t->result = curl_easy_setopt(t->client.curl, CURLOPT_POSTFIELDSIZE, (long)t->request.len)
                    ?: curl_easy_setopt(t->client.curl, CURLOPT_POSTFIELDS, t->request.data)
                    ?: curl_easy_perform(t->client.curl);
}

static void finish(UNUSED struct thread_job *job, UNUSED bool abandoned, void *userdata)
{
    struct traces *t = userdata;

    if (t->result != CURLE_OK && !t->failing)
        log_warn("spans are being dropped: the collector: %s",
                 web_client_explain(&t->client, t->result));
    t->failing = t->result != CURLE_OK;
    metrics_add(t->manager, t->failing ? METRICS_TRACES_DROPPED : METRICS_TRACES_SENT,
                t->calls_sent);
    buf_done(&t->request);
    t->sending = false;
}

static void take_batch(struct traces *t)
{
    otlp_make_request(&t->request, &t->resource, &t->spans);
    buf_done(&t->spans);
    t->calls_sent = t->calls;
    t->calls = 0;
}

static void on_due(UNUSED evutil_socket_t fd, UNUSED short what, void *arg)
{
    struct traces *t = arg;

    if (t->sending) {
        evtimer_add(t->timer, TIMEVAL_MS(SEND_EVERY_MS));
        return;
    }
    take_batch(t);
    t->sending = !t->request.failed && thread_submit(t->thread, &t->job) == 0;
    if (!t->sending) {
        t->result = CURLE_OUT_OF_MEMORY;
        finish(&t->job, false, t);
    }
}

void traces_add_call(struct workspace *workspace, const struct audit_call *call)
{
    struct traces *t = workspace->manager->traces;
    uint64_t now_us = clock_now_us();

    if (!t)
        return;
    if (t->spans.len >= QUEUE_MAX_BYTES ||
        !rate_admit(&workspace->trace_rate, now_us, CALL_COST_US, BURST_US)) {
        metrics_count(t->manager, METRICS_TRACES_DROPPED);
        return;
    }
    otlp_add_call(&t->spans, call, clock_wall_us() - now_us);
    if (t->calls++ == 0)
        evtimer_add(t->timer, TIMEVAL_MS(SEND_EVERY_MS));
}

struct trace_sampling traces_sampling(const struct manager *manager)
{
    return manager->traces ? manager->traces->sampling : (struct trace_sampling){ 0 };
}

static int read_sampler(struct traces *t, const struct settings *s, struct error *err)
{
    const char *own = str_after(s->otel_sampler, "parentbased_");
    char *end = NULL;
    double ratio = streq(own ?: s->otel_sampler, "always_on");

    if (streq(own ?: s->otel_sampler, "traceidratio"))
        ratio = s->otel_sampler_arg ? strtod(s->otel_sampler_arg, &end) : 1;
    else if (ratio == 0 && !streq(own ?: s->otel_sampler, "always_off"))
        return error_say(err, EINVAL,
                         "OTEL_TRACES_SAMPLER must be always_on, always_off or traceidratio, "
                         "perhaps after parentbased_");
    if ((end && *end) || !(ratio >= 0 && ratio <= 1))
        return error_say(err, EINVAL, "OTEL_TRACES_SAMPLER_ARG must be from 0 to 1");
    t->sampling = (struct trace_sampling){ true, own != NULL, (uint64_t)(ratio * TRACE_SHARE_ALL) };
    return 0;
}

/* Splits "a=b,c=d" into keys and decoded values, by turns. */
static int read_pairs(const char *name, const char *text, struct strv *out, struct error *err)
{
    AUTO_STRV struct strv pairs = { 0 };

    if (strv_split(&pairs, text ?: "", ",") < 0)
        return error_oom(err);
    STRV_FOREACH(pair, &pairs) {
        AUTO_WIPE char *key = strdup(pair);
        AUTO_WIPE char *value = strdup(pair);
        char *equals = key ? strchr(key, '=') : NULL;

        if (!equals || !value ||
            url_decode(equals + 1, strlen(equals + 1), false, value, strlen(pair)) < 0 ||
            strpbrk(value, "\r\n"))
            return error_say(err, EINVAL, "%s must be a list such as a=b,c=d%%20e", name);
        *equals = '\0';
        if (strv_add(out, str_trim(key)) < 0 || strv_add(out, str_trim(value)) < 0)
            return error_oom(err);
    }
    return 0;
}

static int describe_resource(struct traces *t, const struct settings *s, struct error *err)
{
    AUTO_STRV struct strv pairs = { 0 };
    const char *service = s->otel_service_name;

    if (read_pairs("OTEL_RESOURCE_ATTRIBUTES", s->otel_resource_attributes, &pairs, err) < 0)
        return error_code(err);
    for (size_t i = 0; i < pairs.len; i += 2)
        if (streq(pairs.items[i], "service.name"))
            service = service ?: pairs.items[i + 1];
        else
            otlp_add_resource_attribute(&t->resource, pairs.items[i], pairs.items[i + 1]);
    otlp_add_resource_attribute(&t->resource, "service.name", service ?: "bulkhead");
    return 0;
}

static int add_header(struct traces *t, const char *name, const char *value, struct error *err)
{
    AUTO_WIPE char *line = str_format("%s: %s", name, value);
    struct curl_slist *headers = line ? curl_slist_append(t->headers, line) : NULL;

    t->headers = headers ?: t->headers;
    return headers ? 0 : error_oom(err);
}

static size_t discard(UNUSED char *data, size_t size, size_t count, UNUSED void *arg)
{
    return size * count;
}

static int prepare_client(struct traces *t, const struct settings *s, struct error *err)
{
    const char *base = s->otel_endpoint ?: "/";
    AUTO_FREE char *url =
        s->otel_traces_endpoint
            ? strdup(s->otel_traces_endpoint)
            : str_format("%s%sv1/traces", base, base[strlen(base) - 1] == '/' ? "" : "/");
    AUTO_STRV struct strv pairs = { 0 };

    if (read_pairs("OTEL_EXPORTER_OTLP_HEADERS", s->otel_headers, &pairs, err) < 0 ||
        add_header(t, "Content-Type", "application/x-protobuf", err) < 0)
        return error_code(err);
    for (size_t i = 0; i < pairs.len; i += 2)
        if (add_header(t, pairs.items[i], pairs.items[i + 1], err) < 0)
            return error_code(err);

    if (!url || !web_client_init(&t->client, TIMEOUT_MS, s->otel_certificate, &t->stopping) ||
        curl_easy_setopt(t->client.curl, CURLOPT_URL, url) ||
        curl_easy_setopt(t->client.curl, CURLOPT_HTTPHEADER, t->headers) ||
        curl_easy_setopt(t->client.curl, CURLOPT_WRITEFUNCTION, discard))
        return error_oom(err);
    return 0;
}

static int prepare(struct traces *t, const struct settings *s, struct error *err)
{
    const struct thread_config config = { "traces", run, finish, t, .max_jobs = 1 };

    if (!streq(s->otel_protocol, "http/protobuf"))
        return error_say(err, EINVAL,
                         "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors take "
                         "on port 4318");
    if (!(t->timer = evtimer_new(t->manager->base, on_due, t)))
        return error_oom(err);
    if (read_sampler(t, s, err) < 0 || describe_resource(t, s, err) < 0 ||
        prepare_client(t, s, err) < 0)
        return error_code(err);
    return thread_new(t->manager->base, &config, &t->thread, err);
}

int traces_start(struct manager *manager, struct error *err)
{
    const struct settings *s = &manager->settings;

    if ((!s->otel_endpoint && !s->otel_traces_endpoint) || s->otel_disabled ||
        streq(s->otel_exporter, "none"))
        return 0;
    if (!(manager->traces = calloc(1, sizeof *manager->traces)))
        return error_oom(err);
    manager->traces->manager = manager;
    /* These variables may be meant for other programs, so they do not stop this one. */
    if (prepare(manager->traces, s, err) < 0) {
        log_error("no traces are sent: %s", err->text);
        traces_stop(manager);
    }
    return 0;
}

void traces_stop(struct manager *manager)
{
    struct traces *t = take_ptr(manager->traces);

    if (!t)
        return;
    t->stopping = true;
    thread_free(t->thread);
    t->stopping = false;
    if (t->calls > 0 && !t->failing &&
        curl_easy_setopt(t->client.curl, CURLOPT_TIMEOUT_MS, (long)LAST_WORDS_MS) == CURLE_OK) {
        take_batch(t);
        run(&t->job, t);
    }
    web_client_done(&t->client);
    curl_slist_free_all(t->headers);
    event_drop(&t->timer);
    buf_done(&t->resource);
    buf_done(&t->spans);
    buf_done(&t->request);
    free(t);
}
