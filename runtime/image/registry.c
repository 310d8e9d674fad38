#include "runtime/image/registry.h"

#include "base/random.h"
#include "base/str.h"
#include "runtime/image/auth.h"

#include <inttypes.h>
#include <poll.h>
#include <pthread.h>

#define DOCKER_HUB_API "registry-1.docker.io"
#define ACCEPT_MANIFESTS \
    MEDIA_OCI_INDEX ", " MEDIA_OCI_MANIFEST ", " MEDIA_DOCKER_INDEX ", " MEDIA_DOCKER_MANIFEST

#define FAILURES_MAX 5    /* of one request, in a row */
#define UNREACHABLE_MAX 2 /* of those */
#define LOGINS_MAX 3
#define FIRST_PAUSE_MS 250
#define RETRY_AFTER_MAX_S 60
#define PROGRESS_BYTES MIB /* an attempt that brought this much starts the count afresh */

struct registry {
    struct source source;
    const struct fetch_job *job;
    struct transport *transport;
    bool answered, plain_http; /* settled by the first request, before there are threads */

    pthread_mutex_t mutex;
    char *authorization;
};

struct attempts {
    unsigned failures, logins;
};

static struct registry *registry_of(struct source *source)
{
    return CONTAINER_OF(source, struct registry, source);
}

/* Asks for /v2/REPOSITORY/KIND/NAME, or for /v2/ itself if kind is NULL. */
static int send_once(struct registry *registry, const char *kind, const char *name,
                     struct transport_request request, struct transport_reply *reply,
                     struct error *err)
{
    const struct reference *reference = &registry->job->reference;
    bool hub = streq(reference->registry, REFERENCE_DEFAULT_REGISTRY);
    AUTO_WIPE char *authorization = NULL;

    pthread_mutex_lock(&registry->mutex);
    int r = str_set(&authorization, registry->authorization);
    pthread_mutex_unlock(&registry->mutex);

    AUTO_FREE char *path =
        kind ? str_format("%s/%s/%s", reference->repository, kind, name) : strdup("");
    AUTO_FREE char *url = str_format("%s://%s/v2/%s", registry->plain_http ? "http" : "https",
                                     hub ? DOCKER_HUB_API : reference->registry, path ?: "");
    *reply = (struct transport_reply){ 0 };
    if (r < 0 || !path || !url)
        return error_oom(err);
    request.url = url;
    request.authorization = authorization;
    return transport_send(registry->transport, &request, reply, err);
}

/* TLS comes first even where plain HTTP is allowed, and a bad certificate is never a reason to
 * do without it. */
static bool should_try_plain_http(const struct registry *registry,
                                  const struct transport_reply *reply)
{
    return !registry->answered && !registry->plain_http && !reply->elsewhere &&
           reply->fault != TRANSPORT_FINAL &&
           reference_listed(&registry->job->reference, &registry->job->plain_http);
}

/* Returns 1 if there is now an Authorization to try, as auth_answer() does. */
static int log_in(struct registry *registry, struct transport_reply *reply, struct error *err)
{
    const struct challenge challenge = reply->challenge;
    char *authorization = NULL;

    int r = auth_answer(registry->transport, registry->job, &challenge, reply, &authorization, err);
    if (r <= 0)
        return r;

    pthread_mutex_lock(&registry->mutex);
    str_wipe(registry->authorization);
    registry->authorization = authorization;
    pthread_mutex_unlock(&registry->mutex);
    return 1;
}

/* Some registries hide a private repository behind a 403 or a 404, and challenge only at their
 * root. Docker always asks there first; we spend that round trip only when it can matter. */
static void seek_challenge(struct registry *registry, struct transport_reply *reply)
{
    struct transport_reply root;
    struct error ignored;

    if ((reply->status != 403 && reply->status != 404) || !login_is_set(&registry->job->login) ||
        send_once(registry, NULL, NULL, (struct transport_request){ 0 }, &root, &ignored) < 0 ||
        root.status != 401)
        return;
    *reply = root;
    reply->challenge.scope[0] = '\0'; /* not about our repository */
}

static bool should_log_in(const struct transport_reply *reply, struct attempts *attempts)
{
    /* A token can expire at any time. A password that was refused once stays wrong. */
    unsigned limit = reply->challenge.scheme == CHALLENGE_BASIC ? 1 : LOGINS_MAX;

    return reply->status == 401 && !reply->elsewhere && attempts->logins++ < limit;
}

static bool pause_to_retry(const struct registry *registry, bool failed,
                           const struct transport_reply *reply, struct attempts *attempts)
{
    long status = reply->status;
    bool passing = failed ? reply->fault != TRANSPORT_FINAL
                          : status == 408 || status == 429 || (status >= 500 && status != 501);
    bool no_service = failed && reply->fault != TRANSPORT_INTERRUPTED;
    bool impatient = no_service || registry->job->kind == FETCH_KIND_CHECK;

    if (reply->received >= PROGRESS_BYTES)
        *attempts = (struct attempts){ 0 };
    if (!passing || reply->retry_after_s > RETRY_AFTER_MAX_S ||
        ++attempts->failures >= (impatient ? UNREACHABLE_MAX : FAILURES_MAX))
        return false;

    uint64_t pause_ms = FIRST_PAUSE_MS << (attempts->failures - 1);
    pause_ms = MAX(pause_ms + random_below(pause_ms / 4), reply->retry_after_s * 1000);
    if (reply->retry_after_s > 0)
        fetch_note("%s is busy; waiting %" PRIu64 " s as it asks",
                   registry->job->reference.registry, reply->retry_after_s);
    poll(NULL, 0, (int)pause_ms);
    return true;
}

static int refused(const struct registry *registry, struct error *err)
{
    const struct fetch_job *job = registry->job;
    const char *host = job->reference.registry;

    if (login_is_set(&job->login))
        return error_say(err, EACCES,
                         "%s refused the login, or the repository %s does not exist; check the "
                         "name, and the login in %s",
                         host, job->reference.repository,
                         job->workspace ? "the workspace's secret DOCKER_AUTH_CONFIG"
                                        : "the operator's credential file");
    if (job->login.helper)
        return error_say(err, EACCES,
                         "%s wants a login, and that is kept by the credential helper \"%.60s\", "
                         "which Bulkhead does not run; put the login in a file and name it in "
                         "BULKHEAD_REGISTRY_AUTH_FILE",
                         host, job->login.helper);
    return error_say(err, EACCES,
                     "the repository %s does not exist on %s, or it needs a login; check the name, "
                     "or give a login with `docker login` or in the workspace's secret "
                     "DOCKER_AUTH_CONFIG",
                     job->reference.repository, host);
}

static int explain_status(const struct registry *registry, const struct transport_reply *reply,
                          const char *name, struct error *err)
{
    const struct reference *reference = &registry->job->reference;
    AUTO_JSON cJSON *json = NULL;
    struct error ignored;

    /* Only a body in the registry API's own form is quoted. */
    const cJSON *fault = NULL;
    if (json_parse(reply->body, strlen(reply->body), JSON_DEFAULT_DEPTH, &json, &ignored) == 0)
        fault = cJSON_GetArrayItem(json_get(json, "errors"), 0);
    const char *message = json_get_str(fault, "message") ?: "no details";

    if (reply->elsewhere)
        return error_say(err, EPROTO, "the server that %s redirected us to answered HTTP %ld",
                         reference->registry, reply->status);
    if (reply->status == 401 || reply->status == 403)
        return refused(registry, err);
    if (reply->status == 404 && streq(json_get_str(fault, "code"), "NAME_UNKNOWN"))
        return error_say(err, ENOENT, "image not found: %s has no repository %s",
                         reference->registry, reference->repository);
    if (reply->status == 404)
        return error_say(err, ENOENT, "image not found: %s/%s has no %s %s; check both names",
                         reference->registry, reference->repository,
                         strchr(name, ':') ? "content" : "tag", name);
    if (reply->status == 429 && reply->retry_after_s)
        return error_say(err, EAGAIN,
                         "%s has put a rate limit on us (%.200s); try again in %" PRIu64
                         " s, or log in",
                         reference->registry, message, reply->retry_after_s);
    if (reply->status == 429)
        return error_say(err, EAGAIN, "%s has put a rate limit on us (%.200s); wait, or log in",
                         reference->registry, message);
    return error_say(err, EPROTO, "%s answered HTTP %ld (%.200s)", reference->registry,
                     reply->status, message);
}

static int exchange(struct registry *registry, const char *kind, const char *name,
                    struct transport_request request, struct transport_reply *reply,
                    struct error *err)
{
    struct attempts attempts = { 0 };

    for (;;) {
        int r = send_once(registry, kind, name, request, reply, err);
        if (r < 0 && should_try_plain_http(registry, reply)) {
            registry->plain_http = true;
            continue;
        }
        if (r == 0 && !registry->answered) {
            registry->answered = true;
            seek_challenge(registry, reply);
        }
        if (r == 0 && (reply->status == 200 || reply->status == 206)) {
            err->code = 0;
            return 0;
        }

        request.offset += reply->received;
        if (r == 0 && should_log_in(reply, &attempts)) {
            r = log_in(registry, reply, err);
            if (r > 0)
                continue;
            /* The service's own trouble is retried below, and its refusal is final. */
            attempts.logins--;
        }
        if (!pause_to_retry(registry, r < 0, reply, &attempts))
            return r < 0 ? r : explain_status(registry, reply, name, err);
    }
}

static int get_manifest(struct registry *registry, const char *name, struct document *document,
                        struct transport_reply *reply, struct error *err)
{
    const struct transport_request request = {
        .accept = ACCEPT_MANIFESTS,
        .receive = document_add,
        .userdata = document,
    };

    if (exchange(registry, "manifests", name, request, reply, err) < 0)
        return error_code(err);
    str_copy(document->served_as, sizeof document->served_as, reply->content_type);
    return 0;
}

static int registry_find(struct source *source, struct source_image *image, struct error *err)
{
    struct registry *registry = registry_of(source);
    const struct reference *reference = &registry->job->reference;
    struct descriptor descriptor = { .digest = reference->digest };
    AUTO_DOCUMENT struct document document = { 0 };
    struct transport_reply reply;
    struct error ignored;

    const char *name = reference->tag[0] ? reference->tag : reference->digest.text;
    if (get_manifest(registry, name, &document, &reply, err) < 0)
        return error_code(err);

    /* For a tag, the registry's word is all there is to check against, and it may give none. */
    if (reference->tag[0] && digest_parse(reply.content_digest, &descriptor.digest, &ignored) < 0)
        descriptor.digest = (struct digest){ 0 };
    descriptor.size = document.text.len;
    return source_follow(source, &document, &descriptor, image, err);
}

static int registry_read_manifest(struct source *source, const struct descriptor *descriptor,
                                  struct document *document, struct error *err)
{
    struct transport_reply reply;

    return get_manifest(registry_of(source), descriptor->digest.text, document, &reply, err);
}

static int registry_read(struct source *source, const struct descriptor *descriptor,
                         blob_fn *receive, void *userdata, struct error *err)
{
    const struct transport_request request = { .receive = receive, .userdata = userdata };
    struct transport_reply reply;

    return exchange(registry_of(source), "blobs", descriptor->digest.text, request, &reply, err);
}

/* Only the registry that once delivered the blob is believed when it says that this caller may
 * have it. Any other has to deliver it again. HEAD will not do to ask: ECR Public refuses it for a
 * blob, and so does storage whose URL was signed for a GET. */
static bool registry_confirms(struct source *source, const struct descriptor *descriptor,
                              const struct image_record *record, const struct record_layer *layer)
{
    struct registry *registry = registry_of(source);
    struct transport_reply reply;
    struct error ignored;

    return !record->imported &&
           streq(record->reference.registry, registry->job->reference.registry) &&
           digest_equal(&layer->blob, &descriptor->digest) &&
           exchange(registry, "blobs", descriptor->digest.text,
                    (struct transport_request){ .probe = true }, &reply, &ignored) == 0;
}

static void registry_free(struct source *source)
{
    struct registry *registry = registry_of(source);

    transport_free(registry->transport);
    str_wipe(registry->authorization);
    free(registry);
}

int registry_open(const struct fetch_job *job, struct source **ret, struct error *err)
{
    AUTO_FREE struct registry *registry = malloc(sizeof *registry);

    if (!registry)
        return error_oom(err);
    *registry = (struct registry){
        .source = { registry_find, registry_read_manifest, registry_read, registry_confirms,
                    registry_free },
        .job = job,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
    };
    if (transport_new(job, &registry->transport, err) < 0)
        return error_code(err);
    *ret = &take_ptr(registry)->source;
    return 0;
}
